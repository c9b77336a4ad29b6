"""The gateway's bookkeeping, on a clock that the test moves."""

import asyncio
import random

import pytest
from prometheus_client import CollectorRegistry

from stanchion_gateway.dispatch.attempt_spans import AttemptSpans
from stanchion_gateway.dispatch.failover import Ledger
from stanchion_gateway.dispatch.metrics import TrafficMetrics
from stanchion_gateway.dispatch.quarantine import QuarantineList, request_digest
from stanchion_gateway.dispatch.tracking import Request
from stanchion_shared.errors import RequestError
from stanchion_shared.service.holdings import Held, Holder
from stanchion_shared.service.roster import LEASE_S, TICK_S, Roster
from stanchion_shared.telemetry.tracing import Tracer
from stanchion_shared.wire.messages import (
    Cancel,
    Claims,
    Heartbeat,
    Holdings,
    Output,
    Outputs,
    Placed,
    Queued,
    Returned,
    Submit,
)
from stanchion_shared.wire.sequences import Sampling, SequenceSpec, TokenLogprobs
from tests.harness import builders


def new_request(id_):
    return Request(id_, builders.card(), "", 0, AttemptSpans(Tracer("gateway", "g"), "attempt"))


class World:
    """One sequence, placed on the worker `w`."""

    def __init__(self):
        self.clock, self.sent, self.culprits = builders.Clock(), [], []
        self.roster = Roster(self.clock)
        self.ledger = Ledger(
            "g",
            self.roster,
            self.clock,
            lambda to, message, headers=None: self.sent.append((to, message)),
            TrafficMetrics(CollectorRegistry()),
            self.culprits.append,
        )
        self.pass_time(0)
        self.request = new_request("request")
        self.ledger.open(self.request, [SequenceSpec([1, 2, 3], 100, num_prompt_logprobs=1)])
        self.place()

    @property
    def attempts(self):
        return [
            a for _, message in self.sent if isinstance(message, Submit) for a in message.attempts
        ]

    def pass_time(self, seconds, worker_is_heard=True):
        self.clock.now += seconds
        self.roster.hear(Heartbeat("s", "scheduler", "ready"))
        if worker_is_heard:
            self.roster.hear(Heartbeat("w", "worker", "ready", "model", builders.card()))
        self.ledger.sweep()

    def place(self):
        self.ledger.on_placed(Placed("w", "boot", [self.attempts[-1].id]))

    def output(self, position, token_ids, attempt=None, finish_reason=None):
        output = Output(*(attempt or self.attempts[-1]).id, position, token_ids, 0, finish_reason)
        self.ledger.on_outputs(Outputs("w", "weights", "fingerprint", [output]))

    def crash(self):
        count = len(self.attempts)
        self.ledger.on_returned(Returned([self.attempts[-1].id], "crashed"))
        while self.request.sequences and len(self.attempts) == count:
            self.pass_time(TICK_S)

    def read(self):
        return [id_ for update in self.request.mailbox.take() for id_ in update.token_ids]


@pytest.fixture
def world():
    return World()


def test_a_gap_resumes_on_the_same_worker_and_the_old_attempt_is_ignored(world):
    [first] = world.attempts
    world.output(0, [10])
    world.output(2, [12])
    world.output(1, [99], attempt=first)
    second = world.attempts[-1]
    assert (second.output_ids, second.preferred_worker, second.weights_id) == ([10], "w", "weights")
    assert second.spec.num_prompt_logprobs is None
    assert ("w", Cancel([first.id])) in world.sent
    world.output(1, [11])
    assert world.read() == [10, 11]


def test_holdings_are_claimed_and_strangers_among_them_cancelled(world):
    [attempt] = world.attempts
    world.ledger.on_holdings(Holdings("w", "worker", [(*attempt.id, 0), ("stranger", 0, 5)]))
    assert world.sent[-2:] == [("w", Claims([attempt.id])), ("w", Cancel([("stranger", 0)]))]


def test_an_attempt_that_keeps_being_mentioned_is_left_alone(world):
    for _ in range(600):
        world.pass_time(TICK_S)
        world.ledger.on_holdings(Holdings("w", "worker", [(*world.attempts[0].id, 0)]))
    assert len(world.attempts) == 1


def test_a_silent_worker_is_left_to_its_lease_which_ends_within_five_seconds(world):
    while not world.roster.expire():
        world.pass_time(TICK_S, worker_is_heard=False)
    assert (len(world.attempts), LEASE_S < world.clock.now <= 5 - TICK_S) == (1, True)
    world.ledger.on_worker_lost("w", "boot")
    assert (world.attempts[-1].avoided_boot_id, world.attempts[-1].preferred_worker) == (
        "boot",
        None,
    )


def test_a_holder_drops_what_is_unclaimed_within_ten_seconds():
    clock = builders.Clock()
    holder, claimed, orphan = Holder(clock), builders.attempt([1]), builders.attempt([1])
    for attempt in (claimed, orphan):
        holder.add(Held(attempt=attempt))
    while not holder.unclaimed():
        clock.now += TICK_S
        holder.claim([claimed.id])
    assert (holder.unclaimed(), clock.now <= 10 - TICK_S) == ([orphan.id], True)


def test_a_sequence_that_makes_progress_survives_any_number_of_crashes(world):
    for position in range(20):
        world.output(position, [position])
        world.crash()
        world.crash()
    assert (world.read(), world.culprits) == (list(range(20)), [])


def test_a_sequence_is_quarantined_only_after_crashing_twice_alone(world):
    for _ in range(4):
        world.crash()
    assert [attempt.is_suspect for attempt in world.attempts] == [False, False, True, True]
    with pytest.raises(RequestError) as caught:
        world.read()
    assert (caught.value.problem.status, len(world.culprits)) == (422, 1)


def test_a_quarantine_covers_other_seeds_and_ends_after_ten_minutes():
    clock = builders.Clock()
    quarantine = QuarantineList(clock)
    quarantine.add(request_digest("m", SequenceSpec([1], 5, Sampling(seed=1))))
    clock.now = 599
    assert quarantine.holds("m", SequenceSpec([1], 5, Sampling(seed=2)))
    assert not quarantine.holds("m", SequenceSpec([1], 5, Sampling(logit_bias={7: 1})))
    assert not quarantine.holds("m", SequenceSpec([2], 5, Sampling(seed=1)))
    clock.now = 601
    assert not quarantine.holds("m", SequenceSpec([1], 5, Sampling(seed=1)))


def open_many(world):
    request = new_request("many")
    world.ledger.open(request, [SequenceSpec([9], 5, choice=choice) for choice in range(8)])
    return request


def outstanding(world, request):
    """The attempts that could reach a worker once every backoff is over."""
    world.pass_time(TICK_S)
    for _ in range(8):
        ids = [each.attempt_id for each in request.sequences.values()]
        world.ledger.on_queued(Queued(ids))
        world.pass_time(TICK_S)
    return [attempt for attempt in world.attempts if attempt.id in ids]


def crash_under(world, attempts):
    world.ledger.on_returned(Returned([attempt.id for attempt in attempts], "crashed"))


@pytest.mark.parametrize("seed", range(20))
def test_a_culprit_costs_four_crashes_whichever_of_its_sequences_reach_the_worker(world, seed):
    request, rng = open_many(world), random.Random(seed)
    for is_alone in (False, False, True, True):
        attempts = outstanding(world, request)
        assert {attempt.is_suspect for attempt in attempts} == {is_alone}
        crash_under(world, rng.sample(attempts, 1 if is_alone else rng.randint(1, 8)))
    assert (request.sequences, len(world.culprits)) == ({}, 1)


def test_an_innocent_sequences_token_does_not_clear_the_culprit_beside_it(world):
    request = open_many(world)
    for _ in range(2):
        crash_under(world, outstanding(world, request))
    for index in (1, 2):
        attempts = {each.spec.choice: each for each in outstanding(world, request)}
        world.output(0, [7], attempts[index], "stop")
        crash_under(world, [attempts[0]])
    assert [culprit.index for culprit in world.culprits] == [0]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_the_rest_of_a_request_goes_on_once_its_suspects_are_cleared(world, is_cancelled):
    request = open_many(world)
    for _ in range(2):
        crash_under(world, [a for a in outstanding(world, request) if a.spec.choice == 3])
    [suspect] = outstanding(world, request)
    if is_cancelled:
        world.ledger.end([request.sequences[3]], "stop")
    else:
        world.output(0, [7], suspect, "stop")
    assert [attempt.is_suspect for attempt in outstanding(world, request)] == [False] * 7


@pytest.mark.parametrize(("other_context", "finish_reason"), [(8192, None), (5, "length")])
def test_a_sequence_that_outgrows_its_worker_moves_if_it_can(world, other_context, finish_reason):
    world.roster.hear(Heartbeat("w", "worker", "ready", "model", builders.card(context_length=5)))
    other = builders.card(context_length=other_context)
    world.roster.hear(Heartbeat("other", "worker", "ready", "model", other))
    world.output(0, [10, 11], finish_reason="length")
    assert [update.finish_reason for update in world.request.mailbox.take()] == [finish_reason]
    assert len(world.attempts) == (1 if finish_reason else 2)


def test_a_large_request_goes_out_a_part_at_a_time(world):
    request = new_request("large")
    world.ledger.open(request, [SequenceSpec([1] * 100_000, 1)] * 25)
    assert len(world.attempts) == 1 + 10
    for index in range(1, 26):
        world.output(0, [7], world.attempts[index], "length")
        world.ledger.sweep()
    assert (len(world.attempts), request.sequences) == (1 + 25, {})


def score_long_prompts(world, count, max_tokens):
    """Returns their request, and a function that delivers one prompt's logprobs."""
    request = new_request("scoring")
    world.ledger.open(
        request, [SequenceSpec([1] * 4200, max_tokens, num_prompt_logprobs=0)] * count
    )
    attempts = world.attempts[-count:]
    world.ledger.on_placed(Placed("w", "boot", [attempt.id for attempt in attempts]))

    def deliver(index):
        output = Output(
            *attempts[index].id,
            position=0,
            token_ids=[7][:max_tokens],
            finish_reason=None if max_tokens else "length",
            prompt_logprobs=[TokenLogprobs(-1.0, [])] * 4199,
        )
        world.ledger.on_outputs(Outputs("w", "weights", "fingerprint", [output]))

    return request, deliver


def cancelled(world):
    return [id_ for _, sent in world.sent if isinstance(sent, Cancel) for id_ in sent.attempts]


def test_prompts_that_are_being_scored_are_not_thrown_away_for_a_slow_reader():
    world = World()
    request, deliver = score_long_prompts(world, 4, max_tokens=0)
    for index in range(4):
        deliver(index)
    assert cancelled(world) == []
    assert [update.index for update in request.mailbox.take()] == [0, 1, 2, 3]


async def test_only_a_reader_that_is_not_waiting_has_its_sequences_paused():
    world = World()
    request, deliver = score_long_prompts(world, 3, max_tokens=9)
    reader = asyncio.create_task(request.mailbox.wait())
    await asyncio.sleep(0)
    deliver(0)
    await reader
    assert cancelled(world) == []
    deliver(1)
    assert cancelled(world) == [attempt.id for attempt in world.attempts[-3:-1]]


def test_updates_name_the_workers_that_computed_them():
    world = World()
    world.output(0, [7])
    world.crash()
    output = Output(*world.attempts[-1].id, 1, [8])
    world.ledger.on_outputs(Outputs("other", "weights", "other arithmetic", [output]))
    [update] = world.request.mailbox.take()
    assert update.fingerprints == {"fingerprint", "other arithmetic"}
