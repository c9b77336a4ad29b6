"""Takes one claimed background response from wherever it stands to its end."""

import asyncio
import logging
from dataclasses import replace

import msgspec

from stanchion_gateway.conversations.commit_log import Commit, CommitLog, Tokens
from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.dispatch.adapter_pins import AdapterPins
from stanchion_gateway.pipeline.events import Run
from stanchion_gateway.pipeline.image_choice import attach_images
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.observation import Observer, current_observation
from stanchion_gateway.pipeline.plan import plan_generation
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller, LoadedImage
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.errors import INTERNAL_ERROR
from stanchion_gateway.protocols.responses.event_stream import split_events
from stanchion_gateway.protocols.responses.request import ENDPOINT, History, ResponsesRequest
from stanchion_gateway.protocols.responses.writer import Kept, ResponsesWriter
from stanchion_gateway.protocols.shapes import validate
from stanchion_gateway.storage.base import ConflictError
from stanchion_gateway.storage.documents import unpack
from stanchion_gateway.storage.records import now
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.adapters import NamedAdapter
from stanchion_shared.wire.images import ImageSpan

log = logging.getLogger(__name__)

COMMIT_S = 0.25
ORDER = "work.order"
_PATIENCE_S = 24 * 3600  # with a fleet that is busy or away
_MODEL_CHANGED = Problem(
    409,
    "model_changed",
    "The model now has other weights, or another tokenizer or template, than this response began "
    "with; send the request again.",
)


class Order(msgspec.Struct):
    """All that any gateway needs to go on as the first one would have."""

    request: Json  # without its input
    model: str
    assets_id: str
    prompt_ids: list[int]  # a template may hold the date
    seed: int
    gives_way: bool
    trace_headers: dict[str, str]
    adapter: NamedAdapter | None = None  # what `model` meant
    images: dict[int, LoadedImage] = {}  # a URL or an upload may not give the same file again
    image_spans: tuple[ImageSpan, ...] = ()


class BackgroundJob:
    """`run` raises `RequestError` for a cause that may pass.

    It raises `ConflictError` once the response is no longer this job's: another gateway has claimed
    it or written to it, or it has been cancelled or deleted.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        observer: Observer,
        stored: StoredResponses,
        record: StoredResponse,
    ) -> None:
        self._pipeline = pipeline
        self._observer = observer
        self._stored = stored
        self._record = record
        self._log = CommitLog(stored, record)

    async def run(self) -> None:
        await self._log.catch_up()
        if self._log.is_open:
            order = await asyncio.to_thread(unpack, await self._read(ORDER), Order)
            with self._observer.observe(ENDPOINT.paths[0], order.trace_headers) as seen:
                meter, seen.is_handed_on = self._pipeline.meter, True
                bill = meter.reopen(Caller(self._record.tenant), order.model, len(order.prompt_ids))
                try:
                    await self._end(order)
                    seen.status, seen.is_complete, seen.is_handed_on = 200, True, False
                finally:
                    if not seen.is_handed_on:  # so the run that ends it bills it, whole and once
                        bill.usage = seen.run.usage() if seen.run else bill.usage
                        await meter.settle(bill)
        await self._log.close()

    async def _end(self, order: Order) -> None:
        seen = current_observation()
        try:
            await self._generate(order)
        except ConflictError:
            seen.is_handed_on = await self._stored.claimant(self._record.key) is not None
            raise
        except RequestError as error:
            seen.problem = error.problem
            # After a restart, a model is unknown until its first worker is back.
            may_pass = error.problem.status in (404, 429) or error.problem.status > 500
            if may_pass and now() < self._record.created_at + _PATIENCE_S:
                raise
        except Exception:
            log.exception("%s failed", self._record.id)
            seen.problem = INTERNAL_ERROR
        if seen.problem:
            await self._require_claim()
            await self._log.interrupt(seen.problem)

    async def _generate(self, order: Order) -> None:
        earlier = [commit.tokens for commit in self._log.commits if commit.tokens]
        await self._require_claim()
        pins = AdapterPins([order.adapter] if order.adapter else [])
        model = await self._pipeline.model(order.model, Caller(self._record.tenant, pins=pins))
        self._require_same(model, order, earlier)
        writer = await asyncio.to_thread(self._plan, model, order, await self._read("input"))
        resumed = [tokens.update() for tokens in earlier]
        async with self._pipeline.run(writer.plan, writer.id, resumed) as run:
            await asyncio.to_thread(_replay, earlier, run, writer)
            while not run.is_finished:
                deltas = await run.read()
                await self._require_claim()
                if not deltas:
                    continue
                events = writer.events(deltas, run.usage)
                events += writer.last_events(run.usage()) if run.is_finished else b""
                call_ids = [piece.id for piece in deltas[0].calls if piece.id]
                tokens = Tokens.of(run.updates[0], call_ids)
                await self._log.append(Commit(split_events(events), tokens, run.is_finished))
                await asyncio.sleep(0 if run.is_finished else COMMIT_S)

    def _plan(self, model: Model, order: Order, packed_input: bytes) -> ResponsesWriter:
        body = order.request | {"input": unpack(packed_input, list[Json]), "seed": order.seed}
        request, record = validate(ResponsesRequest, body), self._record
        task, toolbox = request.task(model.settings.max_json_depth, History(earlier=()))
        task = attach_images(model, task, order.images)
        plan = plan_generation(model, task, Caller(record.tenant, order.gives_way))
        spec = msgspec.structs.replace(
            plan.specs[0], prompt_ids=order.prompt_ids, images=order.image_spans
        )
        kept = Kept(record.id, record.created_at)
        return ResponsesWriter(request, toolbox, replace(plan, specs=[spec]), kept)

    def _require_same(self, model: Model, order: Order, earlier: list[Tokens]) -> None:
        cards = [model.card, *(each.card for each in self._pipeline.fleet.members() if each.card)]
        has_weights = not earlier or any(earlier[0].weights_id == each.weights_id for each in cards)
        is_same = (model.card.assets_id, model.named_adapter) == (order.assets_id, order.adapter)
        if not (is_same and has_weights):
            raise RequestError(_MODEL_CHANGED)

    async def _require_claim(self) -> None:
        claim = await self._stored.claimant(self._record.key)
        if claim is None or claim.value.decode() != self._pipeline.fleet.id:
            raise ConflictError(self._record.id)

    async def _read(self, name: str) -> bytes:
        if (packed := await self._stored.read(self._record, name)) is None:
            raise ConflictError(self._record.id)
        return packed


def _replay(earlier: list[Tokens], run: Run, writer: ResponsesWriter) -> None:
    """Brings the parser and the writer to where the last commit left them."""
    writer.queued_events()
    for tokens in earlier:
        delta = run.replay(tokens.update())
        begun = [piece for piece in delta.calls if piece.id]
        for piece, call_id in zip(begun, tokens.call_ids, strict=True):
            piece.id = call_id
        writer.events([delta], run.usage)
