import msgspec
import numpy as np
import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends.range_checks import check_plan
from stanchion_worker.plan import BlockCopy, Chunk, Draw, StateWrite, StepPlan
from stanchion_worker.runner import GroupShape, RunnerTraits
from tests.checkpoints import write_llama
from tests.worker.backends.stepping import load, logits_of

BLOCK_BYTES = 16 * 2 * 2 * 2 * 32 * 4


@pytest.fixture(scope="module", params=["cpu", "portable"])
def runner(request, tmp_path_factory):
    return load(
        request.param,
        write_llama(tmp_path_factory.mktemp("tiny")),
        kv_cache_dtype="float32",
        kv_cache_bytes=4 * BLOCK_BYTES,
        max_model_len=40,
        max_step_tokens=8,
    )


@pytest.mark.parametrize(
    ("plan", "complaint"),
    [
        (StepPlan([515], [Chunk(0, 1, [0])], [], [0]), r"token id must be in \[0, 515\), got 515"),
        (StepPlan([-1], [Chunk(0, 1, [0])], [], [0]), "token id"),
        (StepPlan([1] * 9, [Chunk(0, 9, [0])], [], []), "at most 8 tokens"),
        (StepPlan([1], [Chunk(0, 2, [0])], [], []), "chunks hold 2"),
        (StepPlan([1], [Chunk(0, 2, [0]), Chunk(5, -1, [1])], [], []), "positions"),
        (StepPlan([1], [Chunk(-1, 1, [0])], [], []), "positions"),
        (StepPlan([1], [Chunk(40, 1, [0, 1, 2])], [], []), "positions"),
        (StepPlan([1], [Chunk(16, 1, [0])], [], []), "cannot hold 17"),
        (StepPlan([1], [Chunk(0, 1, [4])], [], []), r"block must be in \[0, 4\)"),
        (StepPlan([1], [Chunk(16, 1, [-1, 0])], [], []), "block must"),
        (StepPlan([1], [Chunk(0, 1, [0])], [], [1]), "logit row"),
        (StepPlan([1], [Chunk(0, 1, [0])], [], [0, 0]), "ascend"),
        (StepPlan([], [], [BlockCopy(0, 4, 1)], []), "block must"),
        (StepPlan([], [], [BlockCopy(0, 1, 17)], []), "length of a copy"),
    ],
)
def test_a_bad_plan_is_refused_and_the_runner_goes_on(runner, plan, complaint):
    expected = logits_of(runner, [5, 6, 7])
    with pytest.raises(ValueError, match=complaint):
        runner.forward(plan)
    with pytest.raises(ValueError, match="row must"):
        runner.sample([Draw(0, Sampling())])
    assert torch.equal(logits_of(runner, [5, 6, 7]), expected)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"further_tables": ()}, "needs 2 block tables, got 1"),
        ({"further_tables": ([],)}, "0 blocks of 48 cannot hold 20"),
        ({"further_tables": ([9],)}, "block must"),
        ({"state": None}, "starts at 17 needs a state"),
        ({"state": [3]}, "takes 2 blocks, got 1"),
        ({"state": [3, -1]}, "block must"),
        ({"state_writes": (StateWrite(17, [5, 6]),)}, r"ascend in \(17, 20\], got \[17\]"),
        ({"state_writes": (StateWrite(21, [5, 6]),)}, "ascend"),
        ({"state_writes": (StateWrite(20, [5, 6]), StateWrite(18, [7, 8]))}, "ascend"),
        ({"state_writes": (StateWrite(20, [5, 9]),)}, "block must"),
        ({"state_writes": (StateWrite(20, [5, 4]),)}, "written to block 4"),
        ({"state_writes": (StateWrite(18, [5, 6]), StateWrite(20, [6, 7]))}, "written to block 6"),
    ],
)
def test_every_table_and_slot_of_a_shared_pool_is_checked(change, complaint):
    traits = RunnerTraits(
        backend="any",
        arithmetic="any",
        vocab_size=2,
        context_length=40,
        block_size=16,
        num_blocks=9,
        context_per_token=1,
        groups=(GroupShape(16), GroupShape(48)),
        blocks_per_state=2,
    )
    chunk = Chunk(17, 3, [0, 1], ([2],), [3, 4], (StateWrite(18, [5, 6]), StateWrite(20, [7, 8])))
    check_plan(StepPlan([1] * 3, [chunk], [BlockCopy(0, 2, 47)], []), traits, 8)
    with pytest.raises(ValueError, match=complaint):
        check_plan(StepPlan([1] * 3, [msgspec.structs.replace(chunk, **change)], [], []), traits, 8)


@pytest.mark.parametrize(
    ("draw", "complaint"),
    [
        (Draw(1, Sampling()), "row"),
        (Draw(0, Sampling(logit_bias={515: 1})), "biased token"),
        (Draw(0, Sampling(), prompt_ids={-1}), "prompt token"),
        (Draw(0, Sampling(), output_counts={515: 1}), "output token"),
        (Draw(0, Sampling(), given_token_id=515), "given token"),
        (Draw(0, Sampling(), mask=np.zeros(16, np.int32)), "mask"),
    ],
)
def test_a_bad_draw_is_refused(runner, draw, complaint):
    logits_of(runner, [5])
    with pytest.raises(ValueError, match=complaint):
        runner.sample([draw])
