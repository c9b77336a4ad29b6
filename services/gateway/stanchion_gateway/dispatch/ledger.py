"""Knows where every sequence is, and sends again whatever nobody holds.

Any message can be lost and any holder can die. All of it is mended in one way: a new attempt that
carries the tokens delivered so far.
"""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, assert_never

import msgspec

from stanchion_gateway.dispatch.fleet import Update
from stanchion_gateway.dispatch.metrics import TrafficMetrics
from stanchion_gateway.dispatch.quarantine import CULPRIT
from stanchion_gateway.dispatch.tracking import (
    Flight,
    Paused,
    Place,
    Request,
    Unsent,
    WithScheduler,
    WithWorker,
)
from stanchion_shared.errors import Problem
from stanchion_shared.service.roster import TICK_S, Roster
from stanchion_shared.telemetry.tracing import Headers
from stanchion_shared.wire import subjects
from stanchion_shared.wire.messages import (
    Attempt,
    AttemptId,
    Cancel,
    Claims,
    Failed,
    Holdings,
    Message,
    Output,
    Outputs,
    Placed,
    Queued,
    Returned,
    Submit,
)
from stanchion_shared.wire.sequences import SequenceSpec

log = logging.getLogger(__name__)

_UNMENTIONED_S = 3 * TICK_S  # a holder that is alive and says nothing of an attempt has lost it
_MAX_BACKOFF_S = 2.0
_CRASHES_TO_CONVICT = 2  # alone; one could be an operator's doing
# Every attempt carries its whole spec, so a large request goes out a part at a time.
_MAX_SIZE_IN_FLIGHT = 1_000_000


class Send(Protocol):
    def __call__(self, service_id: str, message: Message, headers: Headers = None) -> None: ...


class Ledger:
    def __init__(
        self,
        gateway_id: str,
        roster: Roster,
        clock: Callable[[], float],
        send: Send,
        metrics: TrafficMetrics,
        on_culprit: Callable[[Flight], None],
    ) -> None:
        self._gateway_id = gateway_id
        self._roster = roster
        self._clock = clock
        self._send = send
        self._metrics = metrics
        self._on_culprit = on_culprit
        self._flights: dict[str, Flight] = {}
        self.requests: dict[Request, None] = {}  # those with unfinished sequences

    # From the client's side.

    def open(
        self, request: Request, specs: Sequence[SequenceSpec], warm_ups: Iterable[Flight] = ()
    ) -> None:
        by_prompt = {tuple(flight.spec.prompt_ids): flight for flight in warm_ups}
        for index, spec in enumerate(specs):
            warm_up = by_prompt.pop(tuple(spec.prompt_ids), None) if by_prompt else None
            flight = Flight(subjects.new_id(), index, request, spec, warm_up)
            flight.worker = warm_up.worker if warm_up else None
            self._flights[flight.id] = request.flights[index] = flight
        self.requests[request] = None
        self._submit([request])

    def end(self, flights: Iterable[Flight], reason: str) -> None:
        flights = list(flights)
        self._withdraw(flights, Paused())
        for flight in flights:
            self._forget(flight, reason)

    def fail(self, request: Request, problem: Problem) -> None:
        self.end(request.flights.values(), "error")
        request.mailbox.fail(problem)

    def unpause(self, request: Request) -> None:
        for flight in request.flights.values():
            if isinstance(flight.place, Paused):
                flight.place = Unsent()
        self._submit([request])

    # From the bus.

    def on_queued(self, message: Queued) -> None:
        for flight in self._current(message.attempts):
            self._note_admitted(flight)

    def on_placed(self, message: Placed) -> None:
        flights = self._current(message.attempts)
        for flight in flights:
            self._note_worker(flight, message.worker)
            flight.boot_id = message.boot_id
        self._cancel_others(message.worker, message.attempts, flights)

    def on_outputs(self, message: Outputs) -> None:
        now, gapped, overflowing = time.monotonic(), [], set()
        for output in message.outputs:
            flight = self._flights.get(output.sequence_id)
            if flight is None or flight.attempt != output.attempt:
                continue  # cancelled already; if that was lost, the next holdings will tell
            if output.position > len(flight.output_ids):
                self._note_worker(flight, message.worker)
                gapped.append(flight)
            elif output.position == len(flight.output_ids):
                self._deliver(flight, output, message, now)
                if flight.request.mailbox.is_neglected:
                    overflowing.add(flight.request)
        self._retry(gapped, "message_lost")
        for request in overflowing:
            flights = request.flights.values()
            self._withdraw([flight for flight in flights if not flight.is_scoring], Paused())

    def on_failed(self, message: Failed) -> None:
        for request in {flight.request for flight in self._current(message.attempts)}:
            self.fail(request, message.problem)

    def on_returned(self, message: Returned) -> None:
        flights = self._current(message.attempts)
        match message.reason:
            case "crashed":
                self._blame(flights)
            case "declined":
                for flight in flights:
                    flight.worker = None
                self._retry(flights, "handed_back")
            case _:
                assert_never(message.reason)

    def on_holdings(self, message: Holdings) -> None:
        held = {(sequence_id, number): count for sequence_id, number, count in message.positions}
        flights, gapped = self._current(held), []
        for flight in flights:
            if message.role == "scheduler":
                self._note_admitted(flight)
            else:
                self._note_worker(flight, message.holder)
                if held[flight.id, flight.attempt] > len(flight.output_ids):
                    gapped.append(flight)
        self._send(message.holder, Claims([(flight.id, flight.attempt) for flight in flights]))
        self._cancel_others(message.holder, held, flights)
        self._retry(gapped, "message_lost")

    def on_scheduler_lost(self, scheduler_id: str) -> None:
        self._retry(self._at(WithScheduler(scheduler_id)), "scheduler_lost")

    def on_worker_lost(self, worker_id: str, boot_id: str) -> None:
        flights = [f for f in self._at(WithWorker(worker_id)) if f.boot_id in (None, boot_id)]
        for flight in flights:
            flight.boot_id = boot_id
        self._blame(flights)

    def sweep(self) -> None:
        """Sends what is due, and again what its holder has stopped mentioning."""
        unmentioned = []
        for flight in self._flights.values():
            if isinstance(flight.place, WithScheduler | WithWorker):
                # A holder that has fallen silent altogether is left to its lease.
                alive_at = self._roster.heard_at(flight.place.holder)
                alive_at = self._clock() if alive_at is None else alive_at
                if alive_at - flight.heard_at > _UNMENTIONED_S:
                    unmentioned.append(flight)
        self._retry(unmentioned, "message_lost")
        self._submit(self.requests)

    # Progress.

    def _current(self, attempt_ids: Iterable[AttemptId]) -> list[Flight]:
        found = ((self._flights.get(sequence_id), number) for sequence_id, number in attempt_ids)
        return [flight for flight, number in found if flight and flight.attempt == number]

    def _at(self, place: Place) -> list[Flight]:
        return [flight for flight in self._flights.values() if flight.place == place]

    def _note_admitted(self, flight: Flight) -> None:
        flight.heard_at = self._clock()
        if not flight.request.is_admitted:
            flight.request.is_admitted = True
            flight.request.mailbox.wake()

    def _note_worker(self, flight: Flight, worker_id: str) -> None:
        self._note_admitted(flight)
        if flight.worker != worker_id or not isinstance(flight.place, WithWorker):
            flight.place, flight.worker = WithWorker(worker_id), worker_id
            self._metrics.count_placement(flight)

    def _deliver(self, flight: Flight, output: Output, source: Outputs, now: float) -> None:
        request = flight.request
        self._note_worker(flight, source.worker)
        if flight.num_cached_tokens is None:
            flight.weights_id, flight.fingerprint = source.weights_id, source.fingerprint
            flight.num_cached_tokens = output.num_cached_tokens
            if flight.warm_up and flight.warm_up.num_cached_tokens is not None:
                # What the warm-up computed was computed for this request, and is no hit.
                flight.num_cached_tokens = min(
                    flight.num_cached_tokens, flight.warm_up.num_cached_tokens
                )
        self._metrics.count_output(flight, len(output.token_ids), now)
        flight.output_ids += output.token_ids
        if flight.is_suspect:
            request.num_crashes_alone = 0
        flight.num_retries = flight.num_crashes = 0
        request.waited_s = 0.0
        moves = output.finish_reason == "length" and self._has_room_elsewhere(flight)
        finish_reason = None if moves else output.finish_reason
        request.mailbox.put(
            Update(
                flight.index,
                output.token_ids,
                output.logprobs or [],
                output.prompt_logprobs,
                flight.num_cached_tokens,
                finish_reason,
                output.vector,
                frozenset((source.fingerprint,)),
            )
        )
        if moves:
            self._retry([flight], "handed_back")
        elif finish_reason:
            self._forget(flight, finish_reason)

    def _has_room_elsewhere(self, flight: Flight) -> bool:
        """Whether a sequence that reached its worker's limit could go on with a larger one."""
        if len(flight.output_ids) >= flight.spec.max_tokens:
            return False
        attempt, workers = self._attempt(flight), self._roster.members("worker")
        return any(w.card and w.state == "ready" and attempt.can_run_on(w.card) for w in workers)

    def _forget(self, flight: Flight, reason: str) -> None:
        del self._flights[flight.id], flight.request.flights[flight.index]
        if not flight.request.flights:
            del self.requests[flight.request]
        self._metrics.count_end(flight, reason)
        flight.request.spans.end(flight, reason)

    # New attempts.

    def _blame(self, flights: list[Flight]) -> None:
        for flight in flights:
            flight.request.num_crashes_alone += flight.is_suspect
            flight.num_crashes += 1
            flight.worker, flight.lost_boot_id = None, flight.boot_id
            if (
                flight.request.num_crashes_alone >= _CRASHES_TO_CONVICT
                and flight.id in self._flights
            ):
                log.error(
                    "A request kills the workers that run it",
                    extra={"request_id": flight.request.id},
                )
                self._on_culprit(flight)
                self.fail(flight.request, CULPRIT)
        self._retry(flights, "worker_lost")

    def _retry(self, flights: list[Flight], reason: str) -> None:
        flights = [flight for flight in flights if flight.id in self._flights]
        if not flights:
            return
        self._withdraw(flights, Unsent())
        for flight in flights:
            if flight.num_retries:
                backoff_s = min(0.1 * 2 ** min(flight.num_retries, 8), _MAX_BACKOFF_S)
                flight.place = Unsent(self._clock() + backoff_s * random.uniform(0.5, 1))
            flight.num_retries += 1
            self._metrics.count_retry(flight, reason)
            flight.request.spans.end(flight, reason)
        requests = dict.fromkeys(flight.request for flight in flights)
        for request in requests:
            log.info("Resuming: %s", reason.replace("_", " "), extra={"request_id": request.id})
        self._submit(requests)

    def _withdraw(self, flights: list[Flight], place: Place) -> None:
        """Cancels the flights' attempts, and ignores whatever those still send."""
        by_holder = defaultdict(list)
        for flight in flights:
            if isinstance(flight.place, WithScheduler | WithWorker):
                by_holder[flight.place.holder].append((flight.id, flight.attempt))
            flight.attempt += 1
            flight.place = place
        for holder, attempt_ids in by_holder.items():
            self._send(holder, Cancel(attempt_ids))

    def _cancel_others(self, holder: str, held: Iterable[AttemptId], wanted: list[Flight]) -> None:
        wanted_ids = {(flight.id, flight.attempt) for flight in wanted}
        if unwanted := [attempt_id for attempt_id in held if attempt_id not in wanted_ids]:
            self._send(holder, Cancel(unwanted))

    def _submit(self, requests: Iterable[Request]) -> None:
        now = self._clock()
        for request in requests:
            due = _due(request, now)
            # One replica for each model, so that its queue's bound and fairness are exact.
            if due and (scheduler := self._roster.pick("scheduler", request.card.model)):
                for flight in due:
                    flight.place = WithScheduler(scheduler)
                    flight.heard_at, flight.boot_id = now, None
                submit = Submit([self._attempt(f) for f in due], request.is_admitted)
                self._send(scheduler, submit, request.spans.begin(due))

    def _attempt(self, flight: Flight) -> Attempt:
        spec = flight.spec
        if flight.output_ids:
            spec = msgspec.structs.replace(spec, num_prompt_logprobs=None)
        return Attempt(
            sequence_id=flight.id,
            number=flight.attempt,
            gateway=self._gateway_id,
            model=flight.request.card.model,
            assets_id=flight.request.card.assets_id,
            weights_id=flight.weights_id,
            spec=spec,
            output_ids=flight.output_ids,
            tenant=flight.request.tenant,
            request_id=flight.request.id,
            features=spec.features,
            preferred_worker=flight.worker,
            preferred_fingerprint=flight.fingerprint,
            avoided_boot_id=flight.lost_boot_id,
            is_suspect=flight.is_suspect,
            is_background=flight.request.is_background,
        )


def _due(request: Request, now: float) -> list[Flight]:
    """The unsent flights whose time has come, among the first that fit the window."""
    due, size = [], 0
    for flight in request.flights.values():
        if isinstance(flight.place, Unsent) and flight.place.not_before <= now:
            due.append(flight)
        size += flight.size
        if size >= _MAX_SIZE_IN_FLIGHT:
            break
    return due
