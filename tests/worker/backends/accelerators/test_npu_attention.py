"""Ascend's fused attention against the portable one, in pools whose unused blocks hold NaN."""

import logging
import random

import pytest
import torch

from stanchion_worker.operations import Indexer, Sharpening
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan, Window
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.npu_attention_models import (
    TOLERANCES,
    heads,
    latents,
    load_pair,
)
from tests.worker.backends.accelerators.npu_parts import relative_error, watch
from tests.worker.backends.accelerators.torch_npu_stand_in import attention as stand_in
from tests.worker.backends.stepping import (
    batched_logits,
    logits_after_fork,
    logits_of,
    random_tokens,
)

FIRST, SECOND = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
MERGE = "npu_attention_update"
TOKENS = random_tokens(300)
SLIDING = heads(window=Window(70))
FUSED = {
    **{f"heads of {size}": ([heads(size)] * 2, ()) for size in (64, 80, 128, 256)},
    "a sliding window": ([SLIDING], ()),
    "a chunked window": ([heads(window=Window(128, is_fixed=True))], ()),
    "partial rope with a gain": ([heads(rotated=32, rope_gain=1.3)], ()),
    "no rope, and sharpening": ([heads(rotated=0, sharpening=Sharpening(0.3, 40, 1))], ()),
    "unlike layers": ([SLIDING] * 3 + [heads(128, 2, 1), heads(48, 3, 3)], ()),
    "sinks": ([SLIDING, heads()], ("sinks",)),
    "a shared cache": ([SLIDING, heads()], ("shared",)),
    "beside a state": ([heads()] * 2, ("state",)),
    "latents": ([latents()] * 2, ()),
    "latents of three heads": ([latents(3, rope_gain=1.2, sharpening=Sharpening(0.3, 40))], ()),
}


def assert_close_in_any_batch(runner, reference, dtype=torch.bfloat16):
    expected = logits_of(reference, TOKENS, chunk_size=300)
    limit = TOLERANCES[dtype] * expected.abs().max()
    steps = list(batched_logits(runner, [TOKENS, TOKENS[:150]], [expected] * 2, seed=3))
    steps.append((logits_after_fork(runner, TOKENS, 140), expected[140:]))
    for actual, wanted in steps:
        assert (actual - wanted).abs().max() <= limit


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_and_close_to_the_reference_in_any_batch(npu, caplog, name):
    layers, traits = FUSED[name]
    runner, reference = load_pair(npu, layers, traits=traits)
    assert not caplog.messages
    assert "attention by torch" not in runner.traits.arithmetic
    assert_close_in_any_batch(runner, reference)


@pytest.mark.parametrize("name", ["unlike layers", "latents"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float16, {}), (torch.bfloat16, {"kv_cache_dtype": "float16", "block_size": 256})],
)
def test_other_types_and_larger_blocks(npu, name, dtype, options):
    runner, reference = load_pair(npu, FUSED[name][0], dtype, **options)
    assert "attention by torch" not in runner.traits.arithmetic
    assert_close_in_any_batch(runner, reference, dtype)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (heads(512, 2, 1), "heads of size 512"),
        (heads(40), "heads of size 40"),
        (heads(16, 65, 1), "65 heads over 1 KV heads"),
        (heads(score_cap=3.0), "a cap on its scores"),
        (heads(window=Window(100, is_fixed=True)), "chunks that are not whole pages"),
        (latents(), "latents beside layers of another kind"),
    ],
)
def test_a_layer_that_it_cannot_take_is_portable_beside_the_others(
    npu, caplog, monkeypatch, layer, reason
):
    caplog.set_level(logging.INFO, "stanchion_worker.backends.npu")
    runner, reference = load_pair(npu, [SLIDING, layer], kv_cache_bytes=2**25)
    assert [reason in message for message in caplog.messages] == [True]
    assert "some attention by torch" in runner.traits.arithmetic
    seen = watch(monkeypatch, FIRST, SECOND)
    logits_of(runner, TOKENS[:9])
    assert seen == [FIRST]
    assert_close_in_any_batch(runner, reference)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"block_size": 16}, "a --block-size that is a multiple of 128, got 16"),
        ({"kv_cache_dtype": "float32"}, "16-bit floats"),
        ({"kv_cache_dtype": "fp8"}, "16-bit floats"),
    ],
)
def test_a_flag_that_rules_it_out_is_named(npu, caplog, options, reason):
    runner, reference = load_pair(npu, [SLIDING, heads()], **options)
    assert [reason in message for message in caplog.messages] == [True]
    assert ", attention by torch" in runner.traits.arithmetic
    assert_close_in_any_batch(runner, reference)


def test_what_rules_out_sinks_or_latents(npu):
    from stanchion_worker.backends.npu import attention, latent_attention

    assert "sinks" in attention.obstacle(heads(), torch.float16, has_sinks=True)
    assert "sinks" in attention.obstacle(heads(256), torch.bfloat16, has_sinks=True)
    assert latent_attention.obstacle(latents(indexer=Indexer(2, 128, 8))) == "an indexer"
    assert latent_attention.obstacle(latents(129)) == "129 heads"
    assert "512 + 64" in latent_attention.obstacle(heads(320, 2, 1, 64, latent_size=256))


def test_tables_that_list_more_pages_than_the_pool_has_are_attended_in_parts(npu, monkeypatch):
    runners = load_pair(npu, [heads()], kv_cache_bytes=5 * 128 * 2 * 2 * 64 * 2)
    plan = StepPlan([5, 6, 7], [Chunk(256, 1, [0, 1, own]) for own in (2, 3, 4)], [], [0, 1, 2])
    for runner in runners:
        runner.forward(StepPlan(TOKENS[:256], [Chunk(0, 256, [0, 1])], [], []))
    seen = watch(monkeypatch, FIRST)
    for runner in runners:
        runner.forward(plan)
    assert relative_error(runners[0].logits, runners[1].logits) < 0.03
    assert seen == [FIRST] * 2


def test_long_chunks_expand_their_latents_in_pieces_between_short_ones(npu, monkeypatch):
    from stanchion_worker.backends.npu import latent_attention

    monkeypatch.setattr(latent_attention, "_MAX_PIECE_TOKENS", 256)
    runners = load_pair(npu, [latents()], max_step_tokens=600)
    long, short, other = [9, 3, 7, 1, 5, 11], [2], [4, 6]
    plans = [
        [Chunk(0, 530, long), Chunk(0, 5, short)],
        [Chunk(5, 1, short), Chunk(530, 140, long), Chunk(0, 130, other), Chunk(0, 40, [8])],
    ]
    for chunks in plans:
        seen = watch(monkeypatch, FIRST, SECOND, MERGE)
        rows = list(range(sum(chunk.num_tokens for chunk in chunks)))
        for runner in runners:
            runner.forward(StepPlan(random_tokens(len(rows), len(chunks)), chunks, [], rows))
        errors = (runners[0].logits.cpu() - runners[1].logits).abs().amax(1)
        assert (errors < 0.03 * runners[1].logits.abs().amax(1)).all()
    assert seen == [SECOND, FIRST, FIRST, MERGE, FIRST, MERGE, FIRST, SECOND]


def test_latent_heads_of_another_size_are_absorbed_at_any_length(npu, monkeypatch):
    runner, reference = load_pair(npu, [latents()], head_size=192)
    seen = watch(monkeypatch, FIRST, SECOND)
    assert relative_error(logits_of(runner, TOKENS), logits_of(reference, TOKENS)) < 0.03
    assert set(seen) == {SECOND}


def test_ragged_steps_that_fork_mid_block_match(npu):
    runners = load_pair(npu, [latents()], max_step_tokens=700, kv_cache_bytes=2**23)
    for plan in scenarios.ragged_plans(random.Random(1), 128, 40, 7, 170):
        for runner in runners:
            runner.forward(plan)
        assert relative_error(runners[0].logits, runners[1].logits) < 0.03


@pytest.mark.parametrize(
    "layers", [[SLIDING, heads(128, 2, 1)], [latents()]], ids=["heads", "latents"]
)
@pytest.mark.parametrize("is_copied", [False, True], ids=["in place", "copied"])
def test_what_a_failed_sequence_wrote_spoils_no_hit_on_its_prefix(npu, layers, is_copied):
    runner, reference = load_pair(npu, layers)
    groups = range(len(runner.traits.groups))

    def step(start, end, first_block, copies=()):
        first, *further = [[first_block + group] for group in groups]
        chunk = Chunk(start, end - start, first, tuple(further))
        runner.forward(StepPlan(TOKENS[start:end], [chunk], list(copies), [end - start - 1]))

    step(0, 9, 4)  # so that the blocks to be copied to are known to end in zeros
    step(0, 40, 0)
    with torch.inference_mode():
        for group, storage in enumerate(runner._backend._cache.storages):
            for tensor in storage._layers[0]:
                tensor[storage.paging.pages_of_block(group)[0], 39] = torch.nan
    step(30, 32, 4 * is_copied, [BlockCopy(x, 4 + x, 30) for x in groups if is_copied])
    assert relative_error(runner.logits, logits_of(reference, TOKENS[:32])[-1:]) < 0.03


def test_a_step_of_the_mtp_layer_clears_nothing_and_is_cleared_after(npu):
    runner, _ = load_pair(npu, [heads()])
    logits_of(runner, TOKENS[:9])
    cache, ((keys, _),) = runner._backend._fused, runner._backend._cache.storages[0]._layers
    with torch.inference_mode():
        for start, count in ((0, 2), (9, 3)):
            cache.begin(StepPlan([1] * count, [Chunk(start, count, [0])], [], [], [0] * count))
        keys[0, 9:12] = 1
        cache.begin(StepPlan([1], [Chunk(9, 1, [0])], [], []))
    assert keys[0].cpu().flatten(1).any(1).nonzero().flatten().tolist() == list(range(10))


def test_no_tensor_of_the_pool_outgrows_the_operations_limit(npu, monkeypatch):
    from stanchion_worker.backends.npu import cache

    monkeypatch.setattr(cache, "MAX_TENSOR_BYTES", 2**19)
    runner, _ = load_pair(npu, [heads()])
    ((keys, _),) = runner._backend._cache.storages[0]._layers
    assert (keys.nbytes, runner.traits.num_blocks) == (2**19, 14)


def refuse_the_head_size(monkeypatch):
    monkeypatch.setattr(stand_in, "HEAD_SIZES", (128, 192))
    return SLIDING


def changing(change):
    def fault(monkeypatch):
        attend = stand_in._attend
        monkeypatch.setattr(stand_in, "_attend", lambda call: (change(call), attend(call))[1])
        return SLIDING

    return fault


def widen_the_window(call):
    call.pre_tokens += 1


def ignore_the_window_of_lone_rows(call):
    if len(call.query) == len(call.actual_seq_lengths):
        call.sparse_mode = 3


def misplace_the_totals(monkeypatch):
    mix = stand_in._mix
    monkeypatch.setattr(stand_in, "_mix", lambda *given: (mix(*given)[0], mix(*given)[1] * 0))
    return latents()


@scenarios.on_the_npu_stand_in
@pytest.mark.parametrize(
    "fault",
    [
        refuse_the_head_size,
        changing(widen_the_window),
        changing(ignore_the_window_of_lone_rows),
        misplace_the_totals,
    ],
)
def test_the_self_check_decides_what_the_documents_leave_open(npu, monkeypatch, caplog, fault):
    runner, reference = load_pair(npu, [fault(monkeypatch)])
    assert ["attention failed its self-check" in each for each in caplog.messages] == [True]
    assert_close_in_any_batch(runner, reference)


@scenarios.on_the_npu_stand_in
def test_a_release_without_sinks_costs_only_the_models_that_have_them(npu, monkeypatch, caplog):
    monkeypatch.delattr(f"torch_npu.{SECOND}")
    load_pair(npu, [heads()])
    assert not caplog.messages
    load_pair(npu, [heads()], traits=("sinks",))
    assert "attention failed its self-check" in caplog.text


@scenarios.on_the_npu_stand_in
def test_the_stand_in_refuses_to_index_one_layer_of_every_block(npu, monkeypatch):
    runner, _ = load_pair(npu, [heads()])
    pool = torch.zeros(4, 2, 8)
    monkeypatch.setattr(runner._backend, "begin", lambda plan: pool[:, 1][torch.tensor([0])])
    with pytest.raises(AssertionError, match=r"would first copy all of a view of \[4, 8\]"):
        logits_of(runner, TOKENS[:3])
