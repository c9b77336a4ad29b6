"""Knows where every sequence is, and sends again whatever nobody holds.

Any message can be lost and any holder can die. All of it is mended in one way: a new attempt that
carries the tokens delivered so far.
"""

import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import assert_never

import msgspec

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.metrics import TrafficMetrics
from stanchion_gateway.dispatch.quarantine import QUARANTINED
from stanchion_gateway.dispatch.tracking import (
    Paused,
    Place,
    Request,
    SequenceState,
    Unsent,
    WithScheduler,
    WithWorker,
)
from stanchion_shared.errors import Problem
from stanchion_shared.service.roster import TICK_S, Roster
from stanchion_shared.wire import messages, subjects
from stanchion_shared.wire.messages import AttemptId
from stanchion_shared.wire.sequences import SequenceSpec

log = logging.getLogger(__name__)

_UNMENTIONED_S = 3 * TICK_S  # a holder that is alive and says nothing of an attempt has lost it
_MAX_BACKOFF_S = 2.0
# Every attempt carries its whole spec, so a large request goes out a part at a time.
_MAX_SIZE_IN_FLIGHT = 1_000_000


class Ledger:
    def __init__(
        self,
        gateway_id: str,
        roster: Roster,
        clock: Callable[[], float],
        send: Callable[..., None],  # as `Service.send`
        metrics: TrafficMetrics,
        on_culprit: Callable[[SequenceState], None],
    ) -> None:
        self._gateway_id = gateway_id
        self._roster = roster
        self._clock = clock
        self._send = send
        self._metrics = metrics
        self._on_culprit = on_culprit
        self._sequences: dict[str, SequenceState] = {}
        self.requests: dict[Request, None] = {}  # those with unfinished sequences

    # From the client's side.

    def open(
        self,
        request: Request,
        specs: Sequence[SequenceSpec],
        warm_ups: Iterable[SequenceState] = (),
        resumed: Iterable[Update] = (),
    ) -> None:
        by_prompt = {tuple(each.spec.prompt_ids): each for each in warm_ups}
        for index, spec in enumerate(specs):
            warm_up = by_prompt.pop(tuple(spec.prompt_ids), None) if by_prompt else None
            sequence = SequenceState(subjects.new_id(), index, request, spec, warm_up)
            sequence.worker = warm_up.worker if warm_up else request.worker
            self._sequences[sequence.id] = request.sequences[index] = sequence
        for update in resumed:
            request.sequences[update.index].resume_after(update, request.started_at)
        self.requests[request] = None
        self._submit([request])

    def end(self, sequences: Iterable[SequenceState], reason: str) -> None:
        sequences = list(sequences)
        self._withdraw(sequences, Paused())
        for sequence in sequences:
            self._forget(sequence, reason)

    def fail(self, request: Request, problem: Problem) -> None:
        self.end(request.sequences.values(), "error")
        request.mailbox.fail(problem)

    def unpause(self, request: Request) -> None:
        for sequence in request.sequences.values():
            if isinstance(sequence.place, Paused):
                sequence.place = Unsent()
        self._submit([request])

    # From the bus.

    def on_queued(self, message: messages.Queued) -> None:
        for sequence in self._current(message.attempts):
            self._note_admitted(sequence)

    def on_placed(self, message: messages.Placed) -> None:
        sequences = self._current(message.attempts)
        for sequence in sequences:
            self._note_worker(sequence, message.worker)
            sequence.boot_id = message.boot_id
        self._cancel_others(message.worker, message.attempts, sequences)

    def on_outputs(self, message: messages.Outputs) -> None:
        now, gapped, overflowing = time.monotonic(), [], set()
        for output in message.outputs:
            sequence = self._sequences.get(output.sequence_id)
            if sequence is None or sequence.attempt != output.attempt:
                continue  # cancelled already; if that was lost, the next holdings will tell
            if output.position > len(sequence.output_ids):
                self._note_worker(sequence, message.worker)
                gapped.append(sequence)
            elif output.position == len(sequence.output_ids):
                self._deliver(sequence, output, message, now)
                if sequence.request.mailbox.is_neglected:
                    overflowing.add(sequence.request)
        self._retry(gapped, "message_lost")
        for request in overflowing:
            sequences = request.sequences.values()
            self._withdraw([each for each in sequences if not each.is_scoring], Paused())

    def on_failed(self, message: messages.Failed) -> None:
        for request in {sequence.request for sequence in self._current(message.attempts)}:
            self.fail(request, message.problem)

    def on_returned(self, message: messages.Returned) -> None:
        sequences = self._current(message.attempts)
        match message.reason:
            case "crashed":
                self._blame(sequences)
            case "declined":
                for sequence in sequences:
                    sequence.worker = None
                self._retry(sequences, "handed_back")
            case _:
                assert_never(message.reason)

    def on_holdings(self, message: messages.Holdings) -> None:
        held = {(sequence_id, number): count for sequence_id, number, count in message.positions}
        sequences, gapped = self._current(held), []
        for sequence in sequences:
            if message.role == "scheduler":
                self._note_admitted(sequence)
            else:
                self._note_worker(sequence, message.holder)
                if held[sequence.attempt_id] > len(sequence.output_ids):
                    gapped.append(sequence)
        self._send(message.holder, messages.Claims([each.attempt_id for each in sequences]))
        self._cancel_others(message.holder, held, sequences)
        self._retry(gapped, "message_lost")

    def on_scheduler_lost(self, scheduler_id: str) -> None:
        self._retry(self._at(WithScheduler(scheduler_id)), "scheduler_lost")

    def on_worker_lost(self, worker_id: str, boot_id: str) -> None:
        sequences = [s for s in self._at(WithWorker(worker_id)) if s.boot_id in (None, boot_id)]
        for sequence in sequences:
            sequence.boot_id = boot_id
        self._blame(sequences)

    def sweep(self) -> None:
        """Sends what is due, and again what its holder has stopped mentioning."""
        unmentioned = []
        for sequence in self._sequences.values():
            if isinstance(sequence.place, WithScheduler | WithWorker):
                # A holder that has fallen silent altogether is left to its lease.
                alive_at = self._roster.heard_at(sequence.place.holder)
                alive_at = self._clock() if alive_at is None else alive_at
                if alive_at - sequence.heard_at > _UNMENTIONED_S:
                    unmentioned.append(sequence)
        self._retry(unmentioned, "message_lost")
        self._submit(self.requests)

    # Progress.

    def _current(self, attempt_ids: Iterable[AttemptId]) -> list[SequenceState]:
        found = ((self._sequences.get(sequence_id), number) for sequence_id, number in attempt_ids)
        return [sequence for sequence, number in found if sequence and sequence.attempt == number]

    def _at(self, place: Place) -> list[SequenceState]:
        return [each for each in self._sequences.values() if each.place == place]

    def _note_admitted(self, sequence: SequenceState) -> None:
        sequence.heard_at = self._clock()
        if not sequence.request.is_admitted:
            sequence.request.is_admitted = True
            sequence.request.mailbox.wake()

    def _note_worker(self, sequence: SequenceState, worker_id: str) -> None:
        self._note_admitted(sequence)
        if sequence.worker != worker_id or not isinstance(sequence.place, WithWorker):
            sequence.place, sequence.worker = WithWorker(worker_id), worker_id
            sequence.request.worker = worker_id
            self._metrics.count_placement(sequence)

    def _deliver(
        self, sequence: SequenceState, output: messages.Output, source: messages.Outputs, now: float
    ) -> None:
        request = sequence.request
        self._note_worker(sequence, source.worker)
        if sequence.num_cached_tokens is None:
            sequence.weights_id, sequence.fingerprint = source.weights_id, source.fingerprint
            sequence.num_cached_tokens = output.num_cached_tokens
            if sequence.warm_up and sequence.warm_up.num_cached_tokens is not None:
                # What the warm-up computed was computed for this request, and is no hit.
                sequence.num_cached_tokens = min(
                    sequence.num_cached_tokens, sequence.warm_up.num_cached_tokens
                )
        self._metrics.count_output(sequence, len(output.token_ids), now)
        sequence.output_ids += output.token_ids
        sequence.num_retries = 0
        request.blame.clear(sequence.id)
        request.waited_s = 0.0
        moves = output.finish_reason == "length" and self._has_room_elsewhere(sequence)
        finish_reason = None if moves else output.finish_reason
        request.mailbox.put(
            Update(
                sequence.index,
                output.token_ids,
                output.logprobs or [],
                output.prompt_logprobs,
                sequence.num_cached_tokens,
                finish_reason,
                output.vector,
                frozenset((source.fingerprint,)),
                source.weights_id,
            )
        )
        if moves:
            self._retry([sequence], "handed_back")
        elif finish_reason:
            self._forget(sequence, finish_reason)

    def _has_room_elsewhere(self, sequence: SequenceState) -> bool:
        """Whether a sequence that reached its worker's limit could go on with a larger one."""
        if len(sequence.output_ids) >= sequence.spec.max_tokens:
            return False
        attempt, workers = self._attempt(sequence), self._roster.members("worker")
        return any(w.card and w.state == "ready" and attempt.can_run_on(w.card) for w in workers)

    def _forget(self, sequence: SequenceState, reason: str) -> None:
        del self._sequences[sequence.id], sequence.request.sequences[sequence.index]
        sequence.request.blame.clear(sequence.id)
        if not sequence.request.sequences:
            del self.requests[sequence.request]
        self._metrics.count_end(sequence, reason)
        sequence.request.spans.end(sequence, reason)

    # New attempts.

    def _blame(self, sequences: list[SequenceState]) -> None:
        """One worker has died under all of them."""
        by_request = defaultdict(list)
        for sequence in sequences:
            sequence.worker, sequence.lost_boot_id = None, sequence.boot_id
            by_request[sequence.request].append(sequence)
        for request, lost in by_request.items():
            request.blame.add(each.id for each in lost)
            if request.blame.is_proven:
                extra = {"request_id": request.id}
                log.error("A request kills the workers that run it", extra=extra)
                self._on_culprit(lost[0])
                self.fail(request, QUARANTINED)
            elif request.blame.has_suspects:
                # Any other attempt of this request could kill a worker and prove nothing.
                others = (each for each in request.sequences.values() if each not in lost)
                self._withdraw([s for s in others if not isinstance(s.place, Paused)], Unsent())
        self._retry(sequences, "worker_lost")

    def _retry(self, sequences: list[SequenceState], reason: str) -> None:
        sequences = [each for each in sequences if each.id in self._sequences]
        if not sequences:
            return
        self._withdraw(sequences, Unsent())
        for sequence in sequences:
            if sequence.num_retries:
                backoff_s = min(0.1 * 2 ** min(sequence.num_retries, 8), _MAX_BACKOFF_S)
                sequence.place = Unsent(self._clock() + backoff_s * random.uniform(0.5, 1))
            sequence.num_retries += 1
            self._metrics.count_retry(sequence, reason)
            sequence.request.spans.end(sequence, reason)
        requests = dict.fromkeys(each.request for each in sequences)
        for request in requests:
            log.info("Resuming: %s", reason.replace("_", " "), extra={"request_id": request.id})
        self._submit(requests)

    def _withdraw(self, sequences: list[SequenceState], place: Place) -> None:
        """Cancels the sequences' attempts, and ignores whatever those still send."""
        by_holder = defaultdict(list)
        for sequence in sequences:
            if isinstance(sequence.place, WithScheduler | WithWorker):
                by_holder[sequence.place.holder].append(sequence.attempt_id)
            sequence.attempt += 1
            sequence.place = place
        for holder, attempt_ids in by_holder.items():
            self._send(holder, messages.Cancel(attempt_ids))

    def _cancel_others(
        self, holder: str, held: Iterable[AttemptId], wanted: list[SequenceState]
    ) -> None:
        wanted_ids = {each.attempt_id for each in wanted}
        if unwanted := [attempt_id for attempt_id in held if attempt_id not in wanted_ids]:
            self._send(holder, messages.Cancel(unwanted))

    def _submit(self, requests: Iterable[Request]) -> None:
        now = self._clock()
        for request in requests:
            due = _due(request, now)
            # One replica for each model, so that its queue's bound and fairness are exact.
            if due and (scheduler := self._roster.pick("scheduler", request.card.model)):
                for sequence in due:
                    sequence.place = WithScheduler(scheduler)
                    sequence.heard_at, sequence.boot_id = now, None
                is_admitted = request.is_admitted or request.is_sequel
                submit = messages.Submit([self._attempt(s) for s in due], is_admitted)
                self._send(scheduler, submit, request.spans.begin(due))

    def _attempt(self, sequence: SequenceState) -> messages.Attempt:
        spec = sequence.spec
        if sequence.output_ids:
            spec = msgspec.structs.replace(spec, num_prompt_logprobs=None)
        return messages.Attempt(
            sequence_id=sequence.id,
            number=sequence.attempt,
            gateway=self._gateway_id,
            model=sequence.request.card.model,
            assets_id=sequence.request.card.assets_id,
            weights_id=sequence.weights_id,
            spec=spec,
            output_ids=sequence.output_ids,
            tenant=sequence.request.tenant,
            request_id=sequence.request.id,
            features=spec.features,
            preferred_worker=sequence.worker,
            preferred_fingerprint=sequence.fingerprint,
            avoided_boot_id=sequence.lost_boot_id,
            is_suspect=sequence.is_suspect,
            is_background=sequence.request.is_background,
        )


def _due(request: Request, now: float) -> list[SequenceState]:
    """The unsent sequences whose time has come, among the first that fit the window."""
    due, size, has_suspects = [], 0, request.blame.has_suspects
    for sequence in request.sequences.values():
        if has_suspects and not sequence.is_suspect:
            continue
        if isinstance(sequence.place, Unsent) and sequence.place.not_before <= now:
            due.append(sequence)
        size += sequence.size
        if size >= _MAX_SIZE_IN_FLIGHT:
            break
    return due
