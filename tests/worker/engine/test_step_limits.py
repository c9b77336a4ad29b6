"""What a runner's traits say of its logit rows, and of when its steps are done."""

import itertools

import pytest

from tests.worker.rig import Rig


def test_drafts_and_prompt_logprobs_keep_within_the_logit_rows():
    answers, most = [], []
    for limit in (None, 12):
        rig = Rig(num_seats=8, traits={"max_logit_rows": limit})
        forward, counts = rig.runner.forward, []
        rig.runner.forward = lambda plan, f=forward, c=counts: (
            c.append(len(plan.logit_rows)) or f(plan)
        )
        attempts = [
            rig.add([105, 106, 107, first] * 10, 30, num_prompt_logprobs=0)
            for first in range(120, 132)
        ]
        rig.finish()
        assert not rig.failures
        answers.append([rig.tokens(each) for each in attempts])
        most.append(max(counts))
    assert answers[0] == answers[1]
    assert most[0] > most[1] == 12


@pytest.mark.parametrize(
    ("runs_ahead", "expected"), [(False, [1, 1, 1]), (True, [3])], ids=["waits", "runs ahead"]
)
def test_steps_that_nothing_waited_for_are_timed_with_the_next(runs_ahead, expected):
    rig = Rig(step_tokens=64, traits={"runs_ahead": runs_ahead}, clock=itertools.count().__next__)
    observed = []
    rig.engine._budget.observe = lambda cost, seconds: observed.append((cost, seconds))
    rig.run(list(range(100, 292)), 1)
    assert [seconds for cost, seconds in observed if cost] == expected
    assert sum(cost for cost, _ in observed) >= 192
