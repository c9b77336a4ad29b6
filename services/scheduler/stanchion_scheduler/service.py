"""The scheduler as the bus sees it. Everything that it knows, others can tell it again."""

import asyncio
import itertools
import logging
from collections import defaultdict

from prometheus_client import Counter

from stanchion_scheduler.block_index import BlockIndex, RecentPlacements
from stanchion_scheduler.fair_queue import Lanes, Waiting, queued_tokens
from stanchion_scheduler.placement import Placer
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.bus import Bus, Envelope
from stanchion_shared.errors import Problem
from stanchion_shared.hints import Hints
from stanchion_shared.service.base import Service
from stanchion_shared.service.holdings import Holder
from stanchion_shared.telemetry.tracing import Headers
from stanchion_shared.wire.hashing import routing_hashes, with_images
from stanchion_shared.wire.messages import (
    Assign,
    AttemptId,
    CacheEvent,
    Cancel,
    Claims,
    Failed,
    Heartbeat,
    Holdings,
    Load,
    LoadReport,
    Placed,
    Queued,
    SendSnapshot,
    Submit,
)

log = logging.getLogger(__name__)

_ROUND_SIZE = 64  # attempts for each lookup in the block index
_MAX_TRACED = 16  # sequences of one request; a batch of thousands would drown its trace


class SchedulerService(Service):
    role = "scheduler"
    watches = ("worker",)

    def __init__(self, bus: Bus, hints: Hints, settings: SchedulerSettings) -> None:
        super().__init__(bus)
        self._settings = settings
        self._held: Holder[Waiting] = Holder(self.clock)
        self._queues: dict[str, Lanes] = defaultdict(Lanes)
        serials = itertools.count(1)
        self._placers: dict[str, Placer] = defaultdict(lambda: Placer(self.clock, serials.__next__))
        self._index = BlockIndex(hints, on_gap=lambda worker: self.send(worker, SendSnapshot()))
        self._can_place = asyncio.Event()
        self._placements = Counter(
            "stanchion_scheduler_placements",
            "Attempts placed, by what was known of the chosen worker's cache",
            ["cache"],
            registry=self.registry,
        )

    async def start(self) -> None:
        await super().start()
        self.spawn(self._index.apply_events_forever())
        self.spawn(self._place_forever())
        self.enter("ready")

    async def stop(self) -> None:
        await super().stop()
        self._index.close()

    def heartbeat(self) -> Heartbeat:
        queues = {model: Load(num_waiting=len(queue)) for model, queue in self._queues.items()}
        return Heartbeat(self.id, self.role, self.state, queues=queues)

    def receive(self, envelope: Envelope) -> None:
        match message := envelope.message:
            case Submit() if message.attempts:
                self._admit(message, envelope.headers)
            case Cancel():
                self._drop(message.attempts)
            case Claims():
                self._held.claim(message.attempts)
            case CacheEvent():
                self._index.note(message)
            case LoadReport():
                self._on_load(message)

    def on_peer_change(self, before: Heartbeat | None, after: Heartbeat | None) -> None:
        if before and before.card:
            self._placers[before.card.model].workers.pop(before.sender, None)
        if after and after.card and after.state == "ready":
            self._placers[after.card.model].add(after.sender, after.card)
            self._placers[after.card.model].report(after.sender, after.load, 0)
        self._can_place.set()

    def tick(self) -> None:
        self._drop(self._held.unclaimed())
        self._forget_the_idle()
        for gateway, positions in self._held.positions().items():
            self.send(gateway, Holdings(self.id, self.role, positions))

    def _forget_the_idle(self) -> None:
        for lanes in self._queues.values():
            lanes.interactive.forget_idle_tenants()
            lanes.background.forget_idle_tenants()
        for model in self._queues.keys() | self._placers.keys():
            if not (self._queues[model] or self._placers[model].workers):
                del self._queues[model], self._placers[model]

    def _on_load(self, report: LoadReport) -> None:
        beat = self.roster.get(report.worker)
        if beat and beat.card and beat.card.boot_id == report.boot_id and beat.state == "ready":
            confirmed_serial = report.assigned.get(self.id, 0)
            placer = self._placers[beat.card.model]
            placer.report(report.worker, report.load, confirmed_serial, report.adapters)
            if self._held:
                self._can_place.set()

    def _admit(self, submit: Submit, headers: Headers) -> None:
        first = submit.attempts[0]
        queue, attempt_ids = self._queues[first.model].of(first), [a.id for a in submit.attempts]
        attempts = [attempt for attempt in submit.attempts if self._held.is_news(attempt)]
        # An empty queue takes a request of any size, or a large one could never be served.
        num_queued = (
            0 if submit.is_admitted or not attempts else queue.num_queued_tokens(first.tenant)
        )
        limit = self._settings.max_queued_tokens
        if num_queued and num_queued + sum(map(queued_tokens, attempts)) > limit:
            message = (
                f"The server is overloaded: {num_queued} tokens are already queued, and this "
                f"request would pass the limit of {limit}. Try again shortly."
            )
            problem = Problem(429, "queue_full", message, retry_after_s=1)
            self.send(first.gateway, Failed(attempt_ids, problem))
            return
        for index, attempt in enumerate(attempts):
            entry = Waiting(attempt=attempt, is_resumed=submit.is_admitted and attempt.number > 0)
            if headers and index < _MAX_TRACED:
                entry.headers, entry.span = headers, self.tracer.follow("queue", headers)
            if superseded := self._held.add(entry):
                queue.remove(superseded, is_served=False)
            queue.add(entry)
        self.send(first.gateway, Queued(attempt_ids))
        self._can_place.set()

    def _drop(self, attempt_ids: list[AttemptId]) -> None:
        for entry in self._held.remove(attempt_ids):
            self._queues[entry.attempt.model].of(entry.attempt).remove(entry, is_served=False)

    async def _place_forever(self) -> None:
        while await self._can_place.wait():
            self._can_place.clear()
            for model in list(self._queues):
                try:
                    await self._place_round(self._queues[model], self._placers[model])
                except Exception:
                    log.exception("A round of placement failed")
            await asyncio.sleep(0)

    async def _place_round(self, lanes: Lanes, placer: Placer) -> None:
        background = lanes.background if placer.takes_background else ()
        queue = itertools.chain(lanes.interactive, background)
        placeable = (entry for entry in queue if placer.can_place(entry.attempt))
        entries = list(itertools.islice(placeable, min(placer.num_free_slots, _ROUND_SIZE)))
        if not entries:
            return
        has_choice = len(placer.workers) > 1
        prompts = [_hashes(entry) if has_choice else [] for entry in entries]
        is_sparse = not all(worker.card.resumes_anywhere for worker in placer.workers.values())
        stored = await self._index.match(prompts, is_sparse) if has_choice else None

        recent = RecentPlacements()
        for number, (entry, hashes) in enumerate(zip(entries, prompts, strict=True)):
            attempt, matches = entry.attempt, stored[number] if stored else {}
            recent.extend(matches, hashes)
            if self._held.get(attempt.id) is not entry:
                continue  # cancelled during the lookup
            if (placement := placer.place(attempt, matches)) is None:
                continue
            entry.span.set_attribute("stanchion.worker", placement.worker.id)
            self._held.remove([attempt.id])
            lanes.of(attempt).remove(entry, is_served=True)
            worker, boot_id = placement.worker.id, placement.worker.card.boot_id
            assign = Assign(self.id, placement.serial, attempt, placement.num_uncached_tokens)
            self.send(worker, assign, entry.headers)
            self.send(attempt.gateway, Placed(worker, boot_id, [attempt.id]))
            recent.add(boot_id, hashes, matches.get(boot_id, 0))
            self._placements.labels(
                "hit" if boot_id in matches else "miss" if stored else "unknown"
            ).inc()
        self._index.record(recent.unrecorded)
        if self._held:
            self._can_place.set()


def _hashes(entry: Waiting) -> list[bytes]:
    attempt, spec = entry.attempt, entry.attempt.spec
    if spec.pooling and not spec.pooling.is_cached:
        return []  # an encoder caches nothing
    if spec.audio:  # beside hearing the window, its prompt costs nothing
        return [attempt.prefix_key().root_hash()]
    if entry.hashes is None:
        token_ids = with_images(spec.prompt_ids, spec.images) + attempt.output_ids
        entry.hashes = routing_hashes(attempt.prefix_key(), token_ids)
    return entry.hashes
