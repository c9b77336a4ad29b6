"""Different adapters and the model itself share a step, and none feels the others."""

import random

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from stanchion_shared.errors import RequestError
from stanchion_worker import _kernels
from stanchion_worker.backends.cpu import startup
from stanchion_worker.plan import Chunk, StepPlan
from tests.adapters import BLOCKS, write_adapter
from tests.architectures import write_model
from tests.checkpoints import write_llama, write_qwen2
from tests.worker.adapters.adapted import POOL, TOKENS, Adapted
from tests.worker.backends.hand_cache import Pool, Sequence
from tests.worker.backends.stepping import FLOAT32, load, logits_of, random_tokens
from tests.worker.models.proof import stand_in_for
from tests.worker.models.tiny_mtp import write_mtp

EVERYTHING = f"{BLOCKS}|.*embed_tokens|lm_head"
PROMPTS = [random_tokens(length, seed=length) for length in (60, 9, 33, 41, 25)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), intermediate_size=1001, mlp_bias=True)


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """The last has so high a rank that threads divide one row's update."""
    kinds = [(16, EVERYTHING), (3, r".*\.[kv]_proj|.*0.*up_proj"), (330, EVERYTHING)]
    return [
        write_adapter(model, tmp_path_factory.mktemp("adapter"), seed=rank, rank=rank, modules=x)
        for rank, x in kinds
    ]


def mixed_logits(runner, slots, seed=0):
    """Of `PROMPTS` in random chunks and company: yields a prompt, a position and its logits."""
    rng, pool = random.Random(seed), Pool(runner)
    sequences = [Sequence(pool) for _ in PROMPTS]
    while waiting := [i for i, x in enumerate(PROMPTS) if sequences[i].length < len(x)]:
        tokens, chunks, places = [], [], []
        for i in rng.sample(waiting, rng.randint(1, len(waiting))):
            start = sequences[i].length
            ids = PROMPTS[i][start:][: rng.choice([1, 1, 2, 5, 17])]
            chunks.append(structs.replace(sequences[i].chunk(len(ids)), adapter=slots[i]))
            tokens += ids
            places += [(i, start + offset) for offset in range(len(ids))]
        rows = sorted(rng.sample(range(len(tokens)), rng.randint(0, len(tokens))))
        for row, logits in zip(rows, pool.step(tokens, chunks, rows), strict=True):
            yield *places[row], logits


def assert_mixing_changes_no_bit(model, adapters, **options):
    options |= POOL
    plain, alone = load("cpu", model, **options), load("cpu", model, max_loras=1, **options)
    chosen = [*adapters, None, adapters[0]]
    expected = [
        logits_of(Adapted(alone, adapter) if adapter else plain, prompt)
        for adapter, prompt in zip(chosen, PROMPTS, strict=True)
    ]
    assert not any(torch.equal(logits_of(plain, PROMPTS[i]), expected[i]) for i in range(3))
    runner = load("cpu", model, max_loras=4, num_threads=3, **options)
    for slot, adapter in zip((4, 1, 2), adapters, strict=True):
        runner.place_adapter(slot, runner.read_adapter(adapter))
    for prompt, position, logits in mixed_logits(runner, slots=[4, 1, 2, 0, 4]):
        assert torch.equal(logits, expected[prompt][position])


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_a_row_has_the_same_bits_in_any_batch_and_slot_and_on_any_threads(
    model, adapters, instruction_set, monkeypatch, caplog
):
    monkeypatch.setenv(startup.INSTRUCTION_SET_VARIABLE, instruction_set)
    assert_mixing_changes_no_bit(model, adapters)
    assert "self-check" not in caplog.text


@pytest.mark.parametrize("options", [FLOAT32, {"quantization": "int8"}, {"quantization": "int4"}])
def test_that_holds_over_other_weights_too(model, adapters, options):
    assert_mixing_changes_no_bit(model, adapters, **options)


def test_that_holds_for_routed_experts_and_latent_attention_too(tmp_path):
    model = write_model(tmp_path / "model", "deepseek_v3")
    kinds = [(16, r".*(_proj|\.gate)"), (3, r".*experts\.[12]\.(gate|down)_proj"), (5, ".*_proj")]
    adapters = [write_adapter(model, tmp_path / str(r), rank=r, modules=x) for r, x in kinds]
    assert_mixing_changes_no_bit(model, adapters)


def test_an_update_over_quantised_weights_is_the_one_over_floats(model, tmp_path):
    adapter = write_adapter(model, tmp_path, modules="lm_head|.*_proj", strength=0.5)

    def change(**options):
        runner = load("cpu", model, max_loras=1, **POOL | options)
        return logits_of(Adapted(runner, adapter), TOKENS) - logits_of(runner, TOKENS)

    expected = change(**FLOAT32)
    for quantization, share in (("int8", 0.05), ("int4", 0.3)):
        assert (change(quantization=quantization) - expected).norm() < share * expected.norm()


def test_threads_divide_the_large_update_of_a_lone_row(model, adapters):
    runner = load("cpu", model, max_loras=1, num_threads=3, **POOL)
    processor, adapted = runner._backend._processor, Adapted(runner, adapters[2])
    processor.record_loops()
    logits_of(adapted, [1])
    assert max(count for file, count in processor.take_loops() if "low_rank" in file) >= 3


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_an_adapter_that_overflows_spoils_only_its_own_rows(model, adapters, tmp_path, backend):
    path = write_adapter(model, tmp_path) / "adapter_model.safetensors"
    save_file({name: x * 1e37 for name, x in load_file(path).items()}, path)
    runner = load(backend, model, max_loras=2, max_lora_rank=16, **POOL)
    runner.place_adapter(1, runner.read_adapter(adapters[0]))
    chunks = [Chunk(0, 10, [slot], adapter=slot) for slot in range(3)]
    plan = StepPlan(TOKENS[:30], chunks, [], list(range(30)))
    runner.forward(plan)
    before = runner.logits.clone()
    runner.place_adapter(2, runner.read_adapter(tmp_path))
    runner.forward(plan)
    assert not runner.logits[20:].isfinite().any()
    assert torch.equal(runner.logits[:20], before[:20])


@pytest.mark.slow
def test_values_that_float16_cannot_hold_are_refused_on_an_accelerator(model, tmp_path):
    write_adapter(model, tmp_path, strength=1e12)
    with stand_in_for("npu") as load_on_device:
        runner = load_on_device(model, dtype="float16", enforce_eager=True, max_loras=1, **POOL)
        with pytest.raises(RequestError, match="too large for float16"):
            runner.read_adapter(tmp_path)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_slot_keeps_nothing_of_the_adapter_before(model, adapters, backend):
    runner = load(backend, model, max_loras=1, max_lora_rank=16, **POOL)
    plain = logits_of(runner, TOKENS)
    first, other, again = (logits_of(Adapted(runner, adapters[i]), TOKENS) for i in (1, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(plain, logits_of(load(backend, model, **POOL), TOKENS))


@pytest.mark.parametrize("failed", ["adapters", "linear", "swiglu"])
@pytest.mark.parametrize("name", ["qwen2", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_the_portable_operation_stands_in_for_a_kernel(tmp_path, monkeypatch, name, failed):
    model = tmp_path / "model"
    model = write_qwen2(model) if name == "qwen2" else write_model(model, name)
    adapter = write_adapter(model, tmp_path / "adapter", modules=EVERYTHING)

    def logits():
        runner = load("cpu", model, max_loras=1, **POOL | FLOAT32)
        return logits_of(Adapted(runner, adapter), TOKENS)

    expected = logits()
    monkeypatch.setattr(startup, "find_faults", lambda *_: {failed: "wrong"})
    torch.testing.assert_close(logits(), expected, atol=1e-3, rtol=0)


def test_the_mtp_layer_changes_no_bit_of_an_adapter_s_logits_and_still_guesses(tmp_path):
    model = write_mtp(tmp_path / "model", "glm").folder
    modules = r"model\.layers\.[01]\.self_attn.*_proj|lm_head"
    adapter = write_adapter(model, tmp_path / "adapter", modules=modules)
    without, runner = (
        Adapted(load("cpu", model, max_loras=1, loads_mtp=x, **POOL), adapter)
        for x in (False, True)
    )
    assert torch.equal(logits_of(runner, TOKENS), logits_of(without, TOKENS))
    runner.forward(StepPlan(TOKENS[1:9], [Chunk(0, 8, [0])], [], [7], list(range(8))))
    assert runner.logits.shape[0] == 1
    assert runner.logits.isfinite().all()
