"""The worker as the bus sees it. It keeps one engine process alive and speaks for it."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, assert_never

from stanchion_shared.bus import Bus, Envelope
from stanchion_shared.errors import RequestError, StartupError, unavailable
from stanchion_shared.hints.base import INDEX_TTL_S
from stanchion_shared.process.supervision import keep_alive
from stanchion_shared.service.base import Service
from stanchion_shared.service.holdings import Held, Holder, ids_by_gateway
from stanchion_shared.service.questions import compile_grammar
from stanchion_shared.service.roster import LEASE_S, TICK_S
from stanchion_shared.telemetry.tracing import Headers
from stanchion_shared.wire.adapters import ADAPTERS
from stanchion_shared.wire.messages import (
    AdapterChecked,
    Assets,
    Assign,
    Attempt,
    AttemptId,
    Cancel,
    CheckAdapter,
    Claims,
    DescribeImage,
    Failed,
    FetchAssets,
    Heartbeat,
    Holdings,
    Load,
    LoadReport,
    Output,
    Outputs,
    PrefixCacheReset,
    Refused,
    ResetPrefixCache,
    Returned,
    SendSnapshot,
)
from stanchion_worker.engine.commands import (
    AdapterRead,
    Admit,
    Booted,
    BootFailed,
    Drop,
    GrammarFetched,
    GrammarWanted,
    MediaWanted,
    PoolWanted,
    ReadAdapter,
    Report,
    ResetCache,
    RunningAlone,
)
from stanchion_worker.service import spans
from stanchion_worker.service.cache_feed import CacheFeed
from stanchion_worker.service.colocation import Colocation
from stanchion_worker.service.engine_link import EngineLink
from stanchion_worker.service.media_relay import MediaRelay
from stanchion_worker.service.metrics import WorkerMetrics
from stanchion_worker.settings import WorkerSettings

_GRAMMAR_FETCH_S = 180.0  # longer than a grammar service takes over a verdict
# It may have been the cause, so the question must not go on to the next engine.
_ENDED_WHILE_READING = unavailable(
    "The worker's engine ended while it read the adapter; see its log", code="unavailable"
).problem


@dataclass(eq=False, kw_only=True)
class _Running(Held):
    num_pending_tokens: int
    is_suspect: bool
    is_running_alone: bool = False


@dataclass
class _Boot:
    """What lasts as long as one engine process."""

    link: EngineLink
    booted: Booted
    feed: CacheFeed
    media: MediaRelay
    report: Report | None = None
    snapshot_at: float = -INDEX_TTL_S
    resets: dict[int, Envelope] = field(default_factory=dict)  # unanswered, by command number
    adapter_checks: dict[str, list[Envelope]] = field(default_factory=dict)  # likewise, by source


class WorkerService(Service):
    role = "worker"
    watches = ("grammar",)

    def __init__(
        self, bus: Bus, settings: WorkerSettings, colocation: Colocation | None = None
    ) -> None:
        """The others in `colocation` wait for its weights from now on, until it is stopped."""
        super().__init__(bus)
        self._claims_pool = colocation is not None
        self._colocation = colocation or Colocation()
        self._resident = self._colocation.join(settings)
        self._settings = settings
        self._link: EngineLink | None = None
        self._boot: _Boot | None = None
        self._held: Holder[_Running] = Holder(self.clock)
        self._assigned: dict[str, tuple[int, float]] = {}  # by scheduler: last serial, and when
        self._has_tried_launch = asyncio.Event()
        self._has_ever_booted = False
        self._is_draining = False
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._metrics = WorkerMetrics(self.registry, self.heartbeat)

    async def start(self) -> None:
        """Returns once the engine is loading, which it then does without this event loop."""
        await super().start()
        self.spawn(keep_alive("The engine", self._try_engine))
        await self._has_tried_launch.wait()

    async def wait_for_failure(self) -> None:
        await asyncio.shield(self._failure)

    async def drain(self) -> None:
        self._is_draining = True
        self.enter("draining")
        self.watch("worker")
        while self._held:
            self._hand_back([e for e in self._held if self._has_successor(e.attempt)], "declined")
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        self._hand_back(list(self._held), "declined")
        try:
            await super().stop()
        finally:
            self._colocation.leave(self._resident)

    def heartbeat(self) -> Heartbeat:
        card = self._boot.booted.card if self._boot else None
        step_s = self._link.step_s if self._link else 0.0
        model, aliases = self._settings.served_name, self._settings.aliases
        return Heartbeat(
            *(self.id, self.role, self.state, model, card, self._load(), step_s),
            aliases=aliases,
            adapter_names=tuple(module.name for module in self._settings.lora_modules),
        )

    def receive(self, envelope: Envelope) -> None:
        match message := envelope.message:
            case Assign():
                self._take(message, envelope.headers)
            case Cancel():
                self._drop(message.attempts)
            case Claims():
                self._held.claim(message.attempts)
            case FetchAssets() if self._boot:
                if message.assets_id == self._boot.booted.card.assets_id:
                    self.bus.answer(envelope, Assets(self._boot.booted.assets))
            case DescribeImage() if self._boot:
                self._boot.media.describe(message, envelope)
            case CheckAdapter() if self._boot and ADAPTERS in self._boot.booted.card.features:
                if message.source not in self._boot.adapter_checks:
                    self._boot.link.send(ReadAdapter(message.source))
                self._boot.adapter_checks.setdefault(message.source, []).append(envelope)
            case ResetPrefixCache():
                self._reset_cache(envelope)
            case SendSnapshot() if self._boot:
                # Every scheduler asks, and asks again for each event that was under way.
                if self.clock() - self._boot.snapshot_at > 2 * TICK_S:
                    self._send_snapshot(self._boot)

    def tick(self) -> None:
        if self._link:
            self._link.end_if_stuck(self._settings.step_timeout)
        self._drop(self._held.unclaimed())
        # A scheduler waits for its serial for less than a lease, and has a new id at each start.
        deadline = self.clock() - LEASE_S
        self._assigned = {id_: last for id_, last in self._assigned.items() if last[1] >= deadline}
        for gateway, positions in self._held.positions().items():
            self.send(gateway, Holdings(self.id, self.role, positions))
        if boot := self._boot:
            if self.clock() - boot.snapshot_at > INDEX_TTL_S / 2:
                self._send_snapshot(boot)
            for event in boot.feed.changes() or [boot.feed.latest()]:
                self.send_to_all("scheduler", event)
            self._report_load(boot)

    # The engine's life.

    async def _try_engine(self, _: bool) -> str | None:
        if self._is_draining:
            self._colocation.leave(self._resident)
            return None
        failure = None
        try:
            fate = await self._run_engine()
        except StartupError as error:
            failure, fate = error, f"could not load the model: {error}"
        except Exception as error:
            fate = f"could not be run ({error!r})"
        if self._has_ever_booted:
            self._metrics.restarts.inc()
            return fate
        self._colocation.leave(self._resident)
        advice = "check that the machine has enough memory for the model"
        self._failure.set_exception(
            failure or StartupError(f"The engine {fate} at start; {advice}")
        )
        return None

    async def _run_engine(self) -> str:
        try:
            link = await EngineLink.start(self._settings, self.clock, self._claims_pool)
        finally:
            self._has_tried_launch.set()
        self._link = link
        self._colocation.note(self._resident, is_loading=True)
        try:
            async for event in link.events():
                match event:
                    case Report():
                        self._on_report(event)
                    case GrammarWanted():
                        self.spawn(self._fetch_grammar(event))
                    case MediaWanted():
                        assert self._boot
                        self._boot.media.fetch(event)
                    case AdapterRead():
                        self._answer_adapter_checks(event)
                    case RunningAlone():
                        for entry in self._held:
                            entry.is_running_alone = entry.attempt.id == event.attempt
                    case PoolWanted():
                        self._colocation.claim(self._resident, event.claim, link.answer)
                    case Booted():
                        self._colocation.note(self._resident, is_loading=False)
                        media = MediaRelay(self, self._settings, event, self._gateway_of, link.send)
                        self._boot = _Boot(
                            link, event, CacheFeed(self.id, event.card.boot_id), media
                        )
                        self._has_ever_booted = True
                        self.enter("draining" if self._is_draining else "ready")
                    case BootFailed():
                        raise StartupError(event.reason)
                    case _:
                        assert_never(event)
        finally:
            for question in self._boot.resets.values() if self._boot else ():
                self.bus.answer(question, PrefixCacheReset())  # the cache ends with its engine
            for source in list(self._boot.adapter_checks) if self._boot else ():
                self._answer_adapter_checks(AdapterRead(source, problem=_ENDED_WHILE_READING))
            ended, self._boot, self._link = self._boot, None, None
            had_booted = ended is not None
            if self.state not in ("draining", "stopped"):
                # Requests wait without limit for a worker that is loading, but not one that failed.
                self.enter("loading" if had_booted else "failed")
            self._hand_back(self._blamed(), "crashed")
            self._hand_back(list(self._held), "declined")
            self._colocation.note(self._resident, is_loading=True)
            fate = await link.close()
            if ended:
                await ended.media.close()
            # The memory of an engine that crashed is not free for others: the next one needs it.
            self._colocation.note(self._resident, is_loading=had_booted)
        return fate

    def _blamed(self) -> list[_Running]:
        """Those whose step may have ended the engine. A device can report its error a step late."""
        others = [entry for entry in self._held if not entry.is_suspect]
        alone = next((entry for entry in self._held if entry.is_running_alone), None)
        if alone is None:
            return others
        if alone.attempt.is_background:  # interactive steps come between its own
            return [alone, *(entry for entry in others if not entry.attempt.is_background)]
        return [alone]

    async def _fetch_grammar(self, wanted: GrammarWanted) -> None:
        if (boot := self._boot) is None:
            return
        try:
            async with asyncio.timeout(_GRAMMAR_FETCH_S):
                compiled = await compile_grammar(
                    self, wanted.spec, boot.booted.card, wants_blob=True
                )
            boot.link.send(GrammarFetched(wanted.key, compiled.blob))
        except RequestError as error:
            boot.link.send(GrammarFetched(wanted.key, problem=error.problem))
        except TimeoutError:
            error_ = unavailable(
                "No grammar service answered the worker", code="grammar_unavailable"
            )
            boot.link.send(GrammarFetched(wanted.key, problem=error_.problem))

    def _answer_adapter_checks(self, read: AdapterRead) -> None:
        for question in self._boot.adapter_checks.pop(read.source) if self._boot else ():
            if read.adapter:
                self.bus.answer(question, AdapterChecked(read.adapter))
            elif read.problem:
                self.bus.answer(question, Refused(read.problem))

    # Sequences.

    def _gateway_of(self, attempt_id: AttemptId) -> str | None:
        entry = self._held.get(attempt_id)
        return entry.attempt.gateway if entry else None

    def _take(self, assign: Assign, headers: Headers) -> None:
        attempt, boot = assign.attempt, self._boot
        self._assigned[assign.scheduler] = assign.serial, self.clock()
        if not self._held.is_news(attempt):
            return
        if (
            boot is None
            or self.state != "ready"
            or not attempt.can_run_on(boot.booted.card)
            or attempt.features - attempt.spec.features  # an older scheduler has dropped a field
            or not self._has_seat(attempt, boot.booted.card.max_num_sequences)
        ):
            self.send(attempt.gateway, Returned([attempt.id], "declined"))
            return
        entry = _Running(
            attempt=attempt,
            num_pending_tokens=assign.num_uncached_tokens,
            is_suspect=attempt.is_suspect,
            headers=headers,
        )
        spans.begin_prefill(self.tracer, entry)
        if superseded := self._held.add(entry):
            boot.link.send(Drop([superseded.attempt.id]))
        boot.link.send(Admit(attempt))

    def _has_seat(self, attempt: Attempt, num_seats: int) -> bool:
        """The engine gives an interactive sequence the seat of a background one, which waits."""
        if len(self._held) < num_seats:
            return True
        num_interactive = sum(not entry.attempt.is_background for entry in self._held)
        return not attempt.is_background and num_interactive < num_seats

    def _drop(self, attempt_ids: list[AttemptId]) -> list[_Running]:
        dropped = self._held.remove(attempt_ids)
        if dropped and self._boot:
            self._boot.link.send(Drop([entry.attempt.id for entry in dropped]))
            self._report_load(self._boot)
        return dropped

    def _hand_back(self, entries: list[_Running], reason: Literal["declined", "crashed"]) -> None:
        dropped = self._drop([entry.attempt.id for entry in entries])
        for gateway, attempt_ids in ids_by_gateway(entry.attempt for entry in dropped).items():
            self.send(gateway, Returned(attempt_ids, reason))

    def _on_report(self, report: Report) -> None:
        if (boot := self._boot) is None:
            return
        boot.report = report
        self._metrics.drafted_tokens.inc(report.num_drafted_tokens)
        self._metrics.accepted_tokens.inc(report.num_accepted_tokens)
        boot.feed.note(report.added_hashes, report.removed_hashes)
        if boot.resets:
            self._confirm_resets(boot, report.num_commands)
        has_more_room = bool(report.prefilling or report.failures)
        by_gateway: dict[str, list[Output]] = defaultdict(list)
        for output in report.outputs:
            if entry := self._held.get((output.sequence_id, output.attempt)):
                by_gateway[entry.attempt.gateway].append(output)
                if entry.headers:
                    spans.note_output(self.tracer, entry, output)
                has_more_room |= bool(entry.num_pending_tokens or output.finish_reason)
                entry.position = output.position + len(output.token_ids)
                entry.num_pending_tokens = 0
                entry.is_suspect = entry.is_running_alone = False
                if output.finish_reason:
                    self._held.remove([entry.attempt.id])
        card = boot.booted.card
        for gateway, outputs in by_gateway.items():
            self.send(gateway, Outputs(self.id, card.weights_id, card.fingerprint, outputs))
        for attempt_id, problem in report.failures:
            for entry in self._held.remove([attempt_id]):
                self.send(entry.attempt.gateway, Failed([attempt_id], problem))
        if has_more_room:
            for entry in self._held:
                pending = report.prefilling.get(entry.attempt.sequence_id, entry.num_pending_tokens)
                entry.num_pending_tokens = pending
            self._report_load(boot)
            for event in boot.feed.changes():
                self.send_to_all("scheduler", event)

    # Resetting the cache.

    def _reset_cache(self, question: Envelope) -> None:
        boot = self._boot
        if boot is None or ((encoder := boot.booted.card.encoder) and not encoder.caches):
            self.bus.answer(question, PrefixCacheReset())
        else:
            boot.resets[boot.link.send(ResetCache())] = question

    def _confirm_resets(self, boot: _Boot, num_commands: int) -> None:
        if done := [number for number in boot.resets if number <= num_commands]:
            # Not just the changes: the index also has what the schedulers foresaw in placing.
            self._send_snapshot(boot)
        for number in done:
            self.bus.answer(boot.resets.pop(number), PrefixCacheReset())

    # What the others need to know.

    def _load(self) -> Load:
        report = self._boot.report if self._boot else None
        num_running = min(report.num_running, len(self._held)) if report else 0
        pending = [entry.num_pending_tokens for entry in self._held if entry.attempt.is_background]
        num_seated = min(report.num_background_running, len(pending)) if report else 0
        return Load(
            num_running=num_running,
            num_waiting=len(self._held) - num_running,
            num_pending_tokens=sum(entry.num_pending_tokens for entry in self._held),
            num_used_blocks=report.num_used_blocks if report else 0,
            num_preemptions=report.num_preemptions if report else 0,
            num_suspects=sum(entry.is_suspect for entry in self._held),
            num_background_running=num_seated,
            num_background_waiting=len(pending) - num_seated,
            num_background_pending_tokens=sum(pending),
        )

    def _report_load(self, boot: _Boot) -> None:
        boot_id = boot.booted.card.boot_id
        serials = {scheduler: serial for scheduler, (serial, _) in self._assigned.items()}
        adapters = boot.report.adapters if boot.report else frozenset()
        self.send_to_all("scheduler", LoadReport(self.id, boot_id, self._load(), serials, adapters))

    def _send_snapshot(self, boot: _Boot) -> None:
        boot.snapshot_at = self.clock()
        for event in boot.feed.snapshot():
            self.send_to_all("scheduler", event)

    def _has_successor(self, attempt: Attempt) -> bool:
        """Whether another worker could take the attempt as far as this one could."""
        if self._boot is None:
            return False
        ours = self._boot.booted.card
        length = min(
            len(attempt.spec.prompt_ids) + attempt.spec.max_tokens, ours.max_sequence_tokens
        )
        ready = [w.card for w in self.roster.members("worker") if w.card and w.state == "ready"]
        return any(
            card.weights_id == ours.weights_id
            and card.max_sequence_tokens >= length
            and attempt.can_run_on(card)
            for card in ready
        )
