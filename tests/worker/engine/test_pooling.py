import numpy as np
import pytest

from stanchion_shared.wire.messages import Attempt
from stanchion_shared.wire.sequences import POOLING, PoolingSpec, SequenceSpec
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.runner import DeviceError
from tests.harness.builders import card

RAISES, NOT_FINITE, BREAKS_DEVICE = 7, 8, 9


class Rig:
    """A vector is its sequence's length."""

    def __init__(self):
        self.steps = []
        limits = card(context_length=16, max_step_tokens=10)
        self.engine = EncoderEngine(self.encode, limits, 10, self.steps.append)

    def encode(self, specs):
        self.steps.append([len(spec.prompt_ids) for spec in specs])
        for token_id, error in ((RAISES, ValueError), (BREAKS_DEVICE, DeviceError)):
            if any(token_id in spec.prompt_ids for spec in specs):
                raise error
        rows = [[np.nan if NOT_FINITE in s.prompt_ids else len(s.prompt_ids)] for s in specs]
        return np.array(rows, np.float32)

    def admit(self, name, token_ids, **fields):
        self.engine.admit(attempt(name, token_ids, **fields))

    def finish(self):
        while self.engine.step():
            pass
        report = self.engine.take_report()
        vectors = {o.sequence_id: np.frombuffer(o.vector, "<f4").item() for o in report.outputs}
        return vectors, {name: problem.status for (name, _), problem in report.failures}


def attempt(name, token_ids, **fields):
    spec = SequenceSpec(token_ids, 0, pooling=PoolingSpec())
    return Attempt(
        sequence_id=name,
        number=0,
        gateway=f"gateway of {name}",
        model="m",
        assets_id="a",
        spec=spec,
        features=spec.features,
        **fields,
    )


def test_requests_share_steps_and_the_oldest_is_never_passed_over():
    rig = Rig()
    lengths = {"a": 4, "b": 16, "c": 3, "d": 5, "e": 3}
    for name, length in lengths.items():
        rig.admit(name, [1] * length)
    assert rig.finish() == (lengths, {})
    assert rig.steps == [[4, 3, 3], [16], [5]]


def test_background_work_gives_way():
    rig = Rig()
    rig.admit("background", [1] * 8, is_background=True)
    rig.admit("interactive", [1] * 4)
    rig.finish()
    assert rig.steps == [[4], [8]]


def test_a_suspect_runs_alone_and_a_dropped_sequence_not_at_all():
    rig = Rig()
    rig.admit("a", [1])
    rig.admit("suspect", [1, 1], is_suspect=True)
    rig.admit("dropped", [1, 1, 1])
    rig.engine.drop(("dropped", 0))
    rig.finish()
    assert rig.steps == [("suspect", 0), [2], [1]]


@pytest.mark.parametrize(
    ("token_ids", "status"),
    [([RAISES], 500), ([NOT_FINITE], 500), ([], 400), ([1] * 17, 400), ([10], 400), ([-1], 400)],
)
def test_a_bad_sequence_fails_alone(token_ids, status):
    rig = Rig()
    rig.admit("before", [1])
    rig.admit("bad", token_ids)
    rig.admit("after", [1, 1])
    assert rig.finish() == ({"before": 1, "after": 2}, {"bad": status})


def test_a_broken_device_ends_the_engine():
    rig = Rig()
    rig.admit("a", [BREAKS_DEVICE])
    with pytest.raises(DeviceError, match=r"^$"):
        rig.engine.step()


def test_only_a_worker_that_pools_is_given_such_a_sequence():
    asked = attempt("a", [1])
    assert asked.can_run_on(card(model="m", assets_id="a", features=frozenset({POOLING})))
    assert not asked.can_run_on(card(model="m", assets_id="a"))
