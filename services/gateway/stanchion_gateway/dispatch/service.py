"""The gateway as the bus sees it, and the fleet as the pipeline sees it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from functools import partial

from stanchion_gateway.dispatch.adapter_loading import AdapterLoader
from stanchion_gateway.dispatch.adapter_pins import AdapterPins
from stanchion_gateway.dispatch.attempt_spans import AttemptSpans
from stanchion_gateway.dispatch.catalogue import Catalogue, stopped, total_load
from stanchion_gateway.dispatch.failover import Ledger
from stanchion_gateway.dispatch.loaded_adapters import Adapters, Cell, LoadedAdapters
from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.metrics import TrafficMetrics
from stanchion_gateway.dispatch.quarantine import QUARANTINED, QuarantineList, request_digest
from stanchion_gateway.dispatch.tracking import Paused, Request, SequenceState, WithWorker
from stanchion_gateway.dispatch.usage import UsageTable
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.bus import Bus, Envelope
from stanchion_shared.errors import RequestError, unavailable
from stanchion_shared.service.base import Service
from stanchion_shared.service.questions import ask_each, compile_grammar, fetch_assets
from stanchion_shared.service.roster import TICK_S
from stanchion_shared.wire import messages
from stanchion_shared.wire.adapters import NamedAdapter
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Heartbeat
from stanchion_shared.wire.sequences import GrammarSpec, SequenceSpec

_WARM_UP_AFTER_S = 0.1
_ADMISSION_S = 1.0  # with no word from a scheduler by then, the response begins regardless
_KEEP_ALIVE_S = 3.0
_GRAMMAR_S = 600.0  # a last resort: the grammar service has deadlines of its own
_POLL_S = 0.02
_USAGE_S = 2.0
_RESET_S = 60.0  # a worker answers between two steps
_STATE_WORDS = {"loading": "loading", "draining": "draining", "failed": "failing to load"}


class Generation:
    """Failures behind the gateway show only as pauses."""

    def __init__(self, ledger: Ledger, request: Request, warm_up: Request) -> None:
        self._ledger = ledger
        self._request = request
        self._warm_up = warm_up
        self.dropped: tuple[str, ...] = ()  # why keywords of non-strict tools are not enforced

    @property
    def is_finished(self) -> bool:
        """Whether every sequence has been read to its end, or stopped."""
        return not self._request.sequences and self._request.mailbox.is_empty

    async def read(self) -> list[Update]:
        """Waits for news, or a few quiet seconds. Raises `RequestError` if the request failed."""
        mailbox = self._request.mailbox
        if self._request.sequences:
            await mailbox.wait()
        was_full = mailbox.is_full
        updates = mailbox.take()
        if was_full:
            self._ledger.unpause(self._request)
        return updates

    def stop(self, index: int) -> None:
        """Ends one sequence early, as at a stop string. It yields no further update."""
        self._request.mailbox.discard(index)
        if sequence := self._request.sequences.get(index):
            self._ledger.end([sequence], "stop")

    def hand_on(self, sequel: Request) -> None:
        """No bound on a queue refuses the sequel, which goes where its media have been heard."""
        sequel.is_sequel = True
        if sequel.media.keys() == self._request.media.keys():
            sequel.worker = self._request.worker

    def close(self) -> None:
        """Frees whatever still runs. Must be called, and may be called twice."""
        for request in (self._request, self._warm_up):
            self._ledger.end(request.sequences.values(), "abort")


class GatewayService(Service):
    """Any coroutine here may raise `RequestError`."""

    role = "gateway"
    watches = ("worker", "scheduler", "grammar", "gateway")

    def __init__(self, bus: Bus, settings: GatewaySettings, cell: Cell | None = None) -> None:
        """`cell` is where the gateways of a fleet keep the adapters that admins have loaded."""
        super().__init__(bus)
        self._queue_timeout_s = settings.queue_timeout
        self._catalogue = Catalogue(self.clock, settings.expected_models)
        self._loaded = LoadedAdapters(cell)
        self.adapter_loader = AdapterLoader(
            self, self._catalogue, self._loaded, settings.queue_timeout
        )
        self.usage = UsageTable()
        self._awaited = set(settings.await_models)
        self._compiling = Counter[str]()  # by model, the requests that the ledger has yet to hold
        self._assets: dict[str, asyncio.Task[ModelAssets]] = {}
        self._quarantine = QuarantineList(time.monotonic)
        self._metrics = TrafficMetrics(self.registry)
        self._ledger = Ledger(
            self.id, self.roster, self.clock, self.send, self._metrics, self._quarantine_everywhere
        )

    async def start(self) -> None:
        await super().start()
        self.spawn(self.adapter_loader.reread_forever())
        self.enter("ready")

    async def stop(self) -> None:
        problem = unavailable("The server is shutting down", code="shutting_down").problem
        for request in list(self._ledger.requests):
            self._ledger.fail(request, problem)
        await super().stop()

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.id, self.role, self.state, traffic=self._metrics.traffic)

    def receive(self, envelope: Envelope) -> None:
        match message := envelope.message:
            case messages.Outputs():
                self._ledger.on_outputs(message)
            case messages.Queued():
                self._ledger.on_queued(message)
            case messages.Placed():
                self._ledger.on_placed(message)
            case messages.Holdings():
                self._ledger.on_holdings(message)
            case messages.Returned():
                self._ledger.on_returned(message)
            case messages.Failed():
                self._ledger.on_failed(message)
            case messages.Quarantine():
                self._quarantine.add(message.digest)
            case messages.FetchMedia():
                holders = (x.media for x in self._ledger.requests if message.digest in x.media)
                if media := next(holders, None):  # if not, the worker is about to drop its attempt
                    self.bus.answer(envelope, messages.Media(media[message.digest]))
            case messages.RereadAdapters():
                self.spawn(self.adapter_loader.confirm(envelope))
            case messages.FetchUsage():
                self.bus.answer(envelope, messages.UsageReport(self.usage.rows()))

    def on_peer_stop(self, last: Heartbeat) -> None:
        self._catalogue.note_stop(last)

    def on_peer_change(self, before: Heartbeat | None, after: Heartbeat | None) -> None:
        self._update_catalogue()
        if before and before.role == "scheduler" and after is None:
            self._ledger.on_scheduler_lost(before.sender)
        elif before and before.card and after is None:
            # A worker that has only lost its engine says itself whom that is to be blamed on.
            self._ledger.on_worker_lost(before.sender, before.card.boot_id)
        elif after and after.role == "scheduler":
            self._ledger.sweep()

    def tick(self) -> None:
        self._update_catalogue()
        self._ledger.sweep()
        for request in list(self._ledger.requests):
            self._count_waiting(request)
        self._metrics.observe_fleet(self.loads(), self.roster.members("worker"))
        self._metrics.observe_adapters(self.adapters(), self.cards(), self._ledger.requests)
        self._metrics.paused.set(sum(r.mailbox.is_full for r in self._ledger.requests))

    # For the pipeline and the status routes.

    def missing(self) -> list[str]:
        reasons = super().missing()
        if self.roster.pick("scheduler", "") is None:
            reasons.append("no scheduler is running")
        workers = self.roster.members("worker")
        if not any(worker.state == "ready" for worker in workers):
            states = {f"the worker for {w.model} is {_STATE_WORDS[w.state]}" for w in workers}
            return reasons + (sorted(states) or ["no worker is running"])
        return reasons + [f"the worker for {model} is loading" for model in sorted(self._awaited)]

    def offered(self, allowed: Collection[str] | None = None) -> dict[str, tuple[str, ...]]:
        """The aliases of each model that takes requests, or will once it has loaded."""
        return self._catalogue.offered(allowed)

    def cards(self, allowed: Collection[str] | None = None) -> list[Card]:
        """For each of those that has, that of the worker that takes the longest sequences."""
        cards = self._catalogue.cards
        return [cards[model] for model in self.offered(allowed) if model in cards]

    def adapters(self, allowed: Collection[str] | None = None) -> Adapters:
        return self._catalogue.adapters(self._loaded.changes, allowed)

    def members(self) -> list[Heartbeat]:
        return [member for role in self.watches for member in self.roster.members(role)]

    def is_at_work(self, gateway_id: str) -> bool:
        """Whether another gateway may be trusted to go on with what it has begun."""
        peer = self.roster.get(gateway_id)
        return peer.state == "ready" if peer else not self._has_heard_all

    def loads(self) -> dict[str, messages.Load]:
        workers, schedulers = self.roster.members("worker"), self.roster.members("scheduler")
        return {
            model: total_load(
                [w.load for w in workers if w.model == model]
                + [s.queues[model] for s in schedulers if model in s.queues]
            )
            for model in self._catalogue.cards
        }

    async def model(self, name: str | None) -> tuple[Card, ModelAssets]:
        return (await self.find(name))[:2]

    async def find(
        self,
        name: str | None,
        allowed: Collection[str] | None = None,
        pins: AdapterPins | None = None,
    ) -> tuple[Card, ModelAssets, NamedAdapter | None]:
        """None names the only model. Waits while a worker loads; an unknown name is a 404."""
        waited_s = 0.0
        while True:
            model, adapter = self._resolve(name, allowed, pins)
            card = self._catalogue.cards.get(model) if model else None
            fetch = self._assets.get(card.assets_id) if card else None
            if card and fetch and fetch.done() and not fetch.cancelled():
                if adapter and pins and await pins.pin(adapter) != adapter:
                    continue  # the name has meant another for this work
                return card, fetch.result(), adapter
            if waited_s > self._queue_timeout_s or self.state == "stopped":
                raise self._no_worker()
            await asyncio.sleep(_POLL_S)
            is_loading = model in self._catalogue.loading or self._is_loading_adapter(name)
            waited_s += 0.0 if is_loading else _POLL_S

    async def generate(
        self,
        card: Card,
        specs: Sequence[SequenceSpec],
        id_: str,
        tenant: str,
        is_background: bool,
        resumed: Sequence[Update] = (),
        media: Mapping[str, bytes] | None = None,
        follows: Generation | None = None,
    ) -> Generation:
        """Returns once the specs' one grammar has compiled, and they are admitted."""
        if any(self._quarantine.holds(card.model, spec) for spec in specs):
            raise RequestError(QUARANTINED)
        new_request = partial(Request, id_, card, tenant, time.monotonic(), media=media or {})
        request = new_request(AttemptSpans(self.tracer, "attempt"), is_background)
        warm_up = new_request(AttemptSpans(self.tracer, "warm-up"), is_background, is_warm_up=True)
        if follows:
            follows.hand_on(request)
        generation = Generation(self._ledger, request, warm_up)
        try:
            with self.holding(card.model):
                warm_ups, generation.dropped = await self._compile(specs, warm_up)
            self._ledger.open(request, specs, warm_ups, resumed)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ADMISSION_S):
                    await request.mailbox.wait()
            request.mailbox.raise_if_failed()
        except BaseException:
            generation.close()
            raise
        return generation

    async def compile(self, grammar: GrammarSpec, card: Card) -> tuple[str, ...]:
        """Returns why keywords of non-strict tools are not enforced."""
        async with self._while_grammar_service_answers():
            return (await compile_grammar(self, grammar, card, wants_blob=False)).dropped

    async def check_answer(self, spec: GrammarSpec, text: str) -> str | None:
        """How a finished answer violates its JSON schema, or None if it is valid."""
        async with self._while_grammar_service_answers():
            checked = await self.ask(
                lambda: self.roster.pick("grammar", spec.source),
                messages.CheckAnswer(spec, text),
                messages.AnswerChecked,
            )
        return checked.violation

    # For an admin.

    async def withdraw(self, model: str) -> None:
        """Refuses new requests for it, and returns once only bulk work is left."""
        self._catalogue.withdrawn.add(model)
        self._awaited.discard(model)
        while self._has_requests(model):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)

    def offer(self, model: str) -> None:
        self._catalogue.withdrawn.discard(model)

    async def gather_usage(self) -> list[messages.KeyUsage]:
        others = [peer.sender for peer in self.roster.members("gateway") if peer.sender != self.id]
        reports = await ask_each(
            self, others, messages.FetchUsage(), messages.UsageReport, _USAGE_S
        )
        rows = [row for report in reports.values() for row in report.rows]
        return UsageTable([*self.usage.rows(), *rows]).rows()

    async def reset_prefix_caches(self) -> None:
        workers = [worker.sender for worker in self.roster.members("worker")]
        question = messages.ResetPrefixCache()
        done = await ask_each(self, workers, question, messages.PrefixCacheReset, _RESET_S)
        if silent := [id_ for id_ in workers if id_ not in done and self.roster.get(id_)]:
            message = f"{len(silent)} of {len(workers)} workers did not confirm the reset"
            raise unavailable(message, code="unavailable")

    @property
    def _has_heard_all(self) -> bool:
        return self.clock() > 2 * TICK_S

    # Models.

    def _resolve(
        self, name: str | None, allowed: Collection[str] | None, pins: AdapterPins | None
    ) -> tuple[str | None, NamedAdapter | None]:
        """The model is None if it may yet come."""
        catalogue, may_use = self._catalogue, allowed is None or name in allowed
        adapter = pins.get(name) if pins and name and may_use else None
        if adapter is None and (name is None or not catalogue.is_model(name)):
            adapters = self.adapters(allowed)
            if name and may_use and not self._loaded.is_known:
                return None, None
            if (adapter := adapters.get(name or "")) is None:
                is_sure = self._has_heard_all and not (may_use and self._is_loading_adapter(name))
                return catalogue.resolve(name, allowed, is_sure, adapters), None
        if adapter:
            name, allowed = adapter.base, None
        return catalogue.resolve(name, allowed, self._has_heard_all), adapter

    def _is_loading_adapter(self, name: str | None) -> bool:
        return name is not None and self._catalogue.is_loading_adapter(name, self._loaded.changes)

    def _update_catalogue(self) -> None:
        self._catalogue.update(self.roster.members("worker"))
        self._awaited -= self._catalogue.cards.keys()
        wanted = {card.assets_id for card in self._catalogue.cards.values()}
        for assets_id in wanted - self._assets.keys():
            self._assets[assets_id] = self.spawn(fetch_assets(self, assets_id))
        for assets_id in self._assets.keys() - wanted:
            self._assets.pop(assets_id).cancel()

    @contextlib.contextmanager
    def holding(self, model: str) -> Iterator[None]:
        """`withdraw` waits for the block, as for a request."""
        self._compiling[model] += 1
        try:
            yield
        finally:
            self._compiling[model] -= 1

    def _has_requests(self, model: str) -> bool:
        waiting = (request for request in self._ledger.requests if not request.is_background)
        return self._compiling[model] > 0 or any(each.card.model == model for each in waiting)

    # Grammars.

    async def _compile(
        self, specs: Sequence[SequenceSpec], warm_up: Request
    ) -> tuple[list[SequenceState], tuple[str, ...]]:
        """Returns the warm-ups that it started if the compile was slow, and what was dropped."""
        if (grammar := specs[0].grammar) is None:
            return [], ()
        warm_ups: list[SequenceState] = []

        def start_warm_up() -> None:
            prompts = {tuple(s.prompt_ids): s for s in specs if s.num_prompt_logprobs is None}
            if prompts and not warm_up.is_background:  # bulk work has no wait worth hiding
                self._ledger.open(warm_up, [spec.only_prompt() for spec in prompts.values()])
                warm_ups.extend(warm_up.sequences.values())

        timer = asyncio.get_running_loop().call_later(_WARM_UP_AFTER_S, start_warm_up)
        try:
            dropped = await self.compile(grammar, warm_up.card)
        finally:
            timer.cancel()
        # Those still queued have nothing left to overlap, and count against the queue's bound.
        sequences = warm_up.sequences.values()
        self._ledger.end([s for s in sequences if not isinstance(s.place, WithWorker)], "abort")
        return warm_ups, dropped

    @contextlib.asynccontextmanager
    async def _while_grammar_service_answers(self) -> AsyncIterator[None]:
        """Gives up once none has been there for the queue timeout."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def watch(absent_s: float) -> None:
            nonlocal timer
            is_there = self.bus.is_connected and self.roster.pick("grammar", "") is not None
            if absent_s > self._queue_timeout_s and not deadline.expired():
                deadline.reschedule(loop.time())
            else:
                timer = loop.call_later(TICK_S, watch, 0.0 if is_there else absent_s + TICK_S)

        timer = loop.call_later(TICK_S, watch, 0.0)
        try:
            async with asyncio.timeout(_GRAMMAR_S) as deadline:
                yield
        except TimeoutError:
            message = "No grammar service answered, so the constraint cannot be enforced"
            raise unavailable(message, code="grammar_unavailable") from None
        finally:
            timer.cancel()

    # Waiting.

    def _count_waiting(self, request: Request) -> None:
        request.mailbox.quiet_s += TICK_S
        if request.mailbox.quiet_s >= _KEEP_ALIVE_S:
            request.mailbox.wake()
        card, places = request.card, (each.place for each in request.sequences.values())
        if self._is_stranded(request):
            self._ledger.fail(request, stopped(card.model))
            return
        may_wait = request.is_background or request.is_sequel
        if self.bus.is_connected and (
            card.model in self._catalogue.loading
            or any(isinstance(place, WithWorker | Paused) for place in places)
            or (may_wait and (card.model, card.assets_id) in self._catalogue.ready)
        ):
            return
        request.waited_s += TICK_S
        if request.waited_s > self._queue_timeout_s:
            self._ledger.fail(request, self._no_worker().problem)

    def _is_stranded(self, request: Request) -> bool:
        """An answer that has begun waits for a successor, unless this process knows of none."""
        model, sequences = request.card.model, request.sequences.values()
        if not self._catalogue.is_stopped(model):
            return False
        has_begun = any(each.output_ids or isinstance(each.place, WithWorker) for each in sequences)
        return not (has_begun or request.is_sequel) or model in self._catalogue.withdrawn

    def _no_worker(self) -> RequestError:
        cause = "; ".join(self.missing()) or "every worker that could serve it is full or gone"
        message = f"No worker took the request within {self._queue_timeout_s:g} s: {cause}"
        return unavailable(message, code="queue_timeout")

    def _quarantine_everywhere(self, sequence: SequenceState) -> None:
        digest = request_digest(sequence.request.card.model, sequence.spec)
        self._quarantine.add(digest)
        self.send_to_all("gateway", messages.Quarantine(digest))
