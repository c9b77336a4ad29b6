import queue
import threading

import numpy as np
import pytest

from stanchion_worker.engine.lanes import MAX_LANE_TOKENS, Lanes
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.runner import DeviceError
from tests.harness.builders import card
from tests.worker.engine.test_pooling import BREAKS_DEVICE, RAISES, Rig


class LaneRig(Rig):
    """Two lanes. A batch ends only once `release` has been called with its first length."""

    def __init__(self):
        self.steps, self.now, self.in_lanes = [], 0.0, []
        self.wakes, self._gates = queue.SimpleQueue(), [threading.Event() for _ in range(513)]
        lanes = Lanes([self.encode_in_lane] * 2, lambda: self.wakes.put(None), lambda: self.now)
        limits = card(context_length=512, max_step_tokens=512)
        self.engine = EncoderEngine(self.encode, limits, 10, self.steps.append, lanes)

    def encode_in_lane(self, specs):
        self.in_lanes.append([len(spec.prompt_ids) for spec in specs])
        assert self._gates[len(specs[0].prompt_ids)].wait(30)
        return Rig().encode(specs)

    def admit_all(self, *lengths):
        for length in lengths:
            self.admit(length, [1] * length)

    def release(self, *lengths):
        for length in lengths or range(len(self._gates)):
            self._gates[length].set()

    def step(self):
        self.engine.step()
        report = self.engine.take_report()
        return [output.sequence_id for output in report.outputs], report.num_held

    def finish(self):
        """As the engine's process does."""
        self.release()
        vectors, failures = {}, {}
        while True:
            has_computed = self.engine.step()
            report = self.engine.take_report()
            vectors |= {o.sequence_id: np.frombuffer(o.vector, "<f4")[0] for o in report.outputs}
            failures |= {name: problem.status for (name, _), problem in report.failures}
            if not report.num_held:
                return vectors, failures
            if not has_computed:
                self.wakes.get(timeout=30)


def test_a_lane_goes_on_while_another_is_held_up():
    rig = LaneRig()
    rig.admit_all(40, 41)
    rig.release(41, 39)
    assert rig.step() == ([41], 1)
    rig.admit_all(39)
    assert rig.step() == ([39], 1)
    assert rig.step() == ([], 1)  # a free lane must not keep the engine from its commands
    assert rig.finish() == ({40: 40}, {})
    assert rig.steps == []


@pytest.mark.parametrize(
    "lengths", [[100], [10, 11, 12], [200, 5], [MAX_LANE_TOKENS + 1, MAX_LANE_TOKENS - 2]]
)
def test_work_that_would_leave_a_lane_idle_is_one_step_of_all_threads(lengths):
    rig = LaneRig()
    rig.admit_all(*lengths)
    assert rig.finish() == ({length: length for length in lengths}, {})
    assert (rig.steps, rig.in_lanes) == ([lengths], [])


def test_every_sequence_is_computed_once_and_none_overfills_a_lane():
    rig, lengths = LaneRig(), [*range(1, 60), 300, *range(60, 90)]
    rig.admit_all(*lengths)
    assert rig.finish() == ({length: length for length in lengths}, {})
    assert sorted(x for batch in rig.in_lanes + rig.steps for x in batch) == sorted(lengths)
    assert max(map(sum, rig.in_lanes)) <= MAX_LANE_TOKENS


def test_a_suspect_waits_for_the_lanes_to_empty():
    rig = LaneRig()
    rig.admit_all(40, 41)
    rig.release(41)
    rig.step()
    rig.admit("suspect", [1] * 35, is_suspect=True)
    rig.admit_all(36)
    assert (rig.step(), rig.steps) == (([], 3), [])
    rig.finish()
    assert rig.steps == [("suspect", 0), [35], [36]]


def test_the_engine_reports_nothing_while_a_lane_is_overdue():
    rig = LaneRig()
    rig.admit_all(40, 41)
    rig.release(41)
    rig.step()
    rig.now += 2
    threading.Timer(0.05, rig.release).start()
    assert rig.step() == ([40], 0)


def test_a_bad_sequence_in_a_lane_fails_alone():
    rig = LaneRig()
    rig.admit("bad", [RAISES])
    rig.admit_all(30, 40)
    assert rig.finish() == ({30: 30, 40: 40}, {"bad": 500})
    assert [1, 30] in rig.in_lanes


def test_a_broken_device_in_a_lane_ends_the_engine():
    rig = LaneRig()
    rig.admit("bad", [BREAKS_DEVICE] * 40)
    rig.admit_all(41)
    with pytest.raises(DeviceError, match=r"^$"):
        rig.finish()
