"""Turns a request to /v1/responses into work that begins from what is kept, and is kept itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from stanchion_gateway.conversations.background import BackgroundRunner
from stanchion_gateway.conversations.background_job import ORDER, Order
from stanchion_gateway.conversations.commit_log import Commit, commit_name
from stanchion_gateway.conversations.history import find_history
from stanchion_gateway.conversations.kept import KeptResponses
from stanchion_gateway.conversations.recent import RecentResponses
from stanchion_gateway.conversations.stored import StoredResponse, StoredResponses
from stanchion_gateway.field_errors import unsupported_field
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.observation import Observer, current_observation
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.pipeline.stages import Pipeline, offload
from stanchion_gateway.pipeline.tasks import Caller, GenerationTask
from stanchion_gateway.protocols.adapter import INLINE_BYTES, Endpoint, Generate, Json, Work
from stanchion_gateway.protocols.responses import ids
from stanchion_gateway.protocols.responses.event_stream import split_events
from stanchion_gateway.protocols.responses.request import ENDPOINT, ResponsesRequest
from stanchion_gateway.protocols.responses.toolbox import Toolbox
from stanchion_gateway.protocols.responses.writer import Kept, ResponsesWriter
from stanchion_gateway.storage.base import Storage
from stanchion_gateway.storage.documents import pack
from stanchion_gateway.storage.quota import Quota
from stanchion_gateway.storage.records import now
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.hints import Hints
from stanchion_shared.telemetry.tracing import current_headers

log = logging.getLogger(__name__)

_MAX_UNFINISHED = 256  # background responses of one key


class Queued(NamedTuple):
    """A background response that has been accepted."""

    record: StoredResponse
    response: Json
    is_streamed: bool
    warning: str


class _Turn(NamedTuple):
    fields: Json  # the body without its input
    request: ResponsesRequest
    task: GenerationTask
    toolbox: Toolbox
    id: str | None  # None if it is not to be kept
    packed_input: bytes
    num_stored_bytes: int  # roughly, apart from what is generated


class _SavingWriter(ResponsesWriter):
    def __init__(
        self, turn: _Turn, kept: Kept, save: Callable[[bytes], Awaitable[str]], plan: Plan
    ) -> None:
        super().__init__(turn.request, turn.toolbox, plan, kept)
        self._save = save

    async def save(self, usage: Usage) -> str:
        is_slow = self.plan.task.logprobs is not None
        warning = await self._save(await offload(lambda: pack(self.response(usage)), is_slow))
        self._is_kept = not warning  # for a stream, whose headers have gone
        return warning


class Conversations:
    def __init__(
        self, pipeline: Pipeline, observer: Observer, hints: Hints, storage: Storage, quota: Quota
    ) -> None:
        self.pipeline = pipeline
        self._settings = pipeline.settings
        self._recent = RecentResponses(hints, pipeline.settings)
        self._stored = StoredResponses(storage, quota)
        self.background = BackgroundRunner(pipeline, observer, self._stored)

    def of(self, tenant: str) -> KeptResponses:
        return KeptResponses(self._recent, self._stored, tenant)

    async def read(self, endpoint: Endpoint, source: bytes, caller: Caller) -> Work | Queued:
        if endpoint is not ENDPOINT:
            return await endpoint.read(source, self._settings)
        turn = await self._read_turn(source, caller, keeps_recent=self._recent.is_on)
        return await (self._queue if turn.request.background else self._answer)(turn, caller)

    async def read_line(self, endpoint: Endpoint, source: bytes, caller: Caller) -> Work:
        """Of a batch, whose thousands of lines would push out the key's conversations."""
        if endpoint is not ENDPOINT:
            return await endpoint.read(source, self._settings)
        turn = await self._read_turn(source, caller, keeps_recent=False)
        if turn.request.background:
            raise unsupported_field("background", "a batch runs in the background already")
        return await self._answer(turn, caller)

    async def _read_turn(self, source: bytes, caller: Caller, *, keeps_recent: bool) -> _Turn:
        settings, is_large = self._settings, len(source) > INLINE_BYTES
        body, request = await offload(lambda: ENDPOINT.parse(source, settings), is_large)
        assert isinstance(request, ResponsesRequest)
        room = settings.max_body_bytes - len(source)
        found, id_ = await find_history(request, self.of(caller.tenant), room), None
        if is_stored := request.store or request.background:
            id_ = StoredResponse.new_id()
        elif keeps_recent and request.store is None:
            id_ = ids.new_recent_id()

        def translate() -> _Turn:
            task, toolbox = request.task(settings.max_json_depth, found.history())
            packed = pack(found.conversation(request, body, id_)) if id_ else b""
            fields = {name: value for name, value in body.items() if name != "input"}
            size = len(packed) + len(pack(fields)) if is_stored else 0
            return _Turn(fields, request, task, toolbox, id_, packed, size)

        return await offload(translate, is_large or bool(found.earlier or found.referenced))

    async def _answer(self, turn: _Turn, caller: Caller) -> Generate:
        if turn.id is None:
            return Generate(turn.task, partial(ResponsesWriter, turn.request, turn.toolbox))
        kept = Kept(turn.id, now())
        record = await self._admit(turn, caller) if turn.request.store else None

        async def save(packed_output: bytes) -> str:
            documents = {"input": turn.packed_input, "output": packed_output}
            if record:
                await self._stored.add(record, documents, turn.num_stored_bytes)
            elif cause := await self._recent.add(caller.tenant, kept.id, documents):
                log.warning("%s was not kept: %s", kept.id, cause)
                return f"This response cannot be gone on from or asked for again: {cause}."
            return ""

        return Generate(turn.task, partial(_SavingWriter, turn, kept, save))

    async def _queue(self, turn: _Turn, caller: Caller) -> Queued:
        plan = await self.pipeline.plan(turn.task, caller)
        async with self.pipeline.accept(plan) as warning:
            return await self._store_order(turn, plan, warning)

    async def _store_order(self, turn: _Turn, plan: Plan, warning: str) -> Queued:
        caller = plan.caller
        if len(await self._stored.unfinished(caller.tenant)) >= _MAX_UNFINISHED:
            message = (
                f"This key has {_MAX_UNFINISHED} unfinished background responses; wait, cancel "
                "some, or use a batch."
            )
            raise RequestError(Problem(429, "too_many_responses", message, retry_after_s=5))
        record, card, spec = await self._admit(turn, caller), plan.model.card, plan.specs[0]
        kept = Kept(record.id, record.created_at)
        writer = ResponsesWriter(turn.request, turn.toolbox, plan, kept)
        order = Order(
            request=turn.fields,
            model=plan.model.name,
            adapter=plan.model.named_adapter,
            assets_id=card.assets_id,
            prompt_ids=spec.prompt_ids,
            seed=spec.sampling.seed,
            gives_way=caller.is_background,
            trace_headers=dict(current_headers() or {}),
            images=dict(plan.task.loaded_images),
            image_spans=spec.images,
        )
        documents = await asyncio.to_thread(
            lambda: {
                "input": turn.packed_input,
                ORDER: pack(order),
                commit_name(0): pack(Commit(split_events(writer.queued_events()))),
            }
        )
        size = sum(map(len, documents.values()))
        await self._stored.add(record, documents, size, self.pipeline.fleet.id)
        self.background.start(record.key)
        seen = current_observation()
        seen.request_id, seen.is_handed_on = record.id, True
        return Queued(record, writer.response(), turn.request.stream, warning)

    async def _admit(self, turn: _Turn, caller: Caller) -> StoredResponse:
        """Before anything is computed for it."""
        assert turn.id is not None
        await self._stored.quota.admit(caller.tenant, turn.num_stored_bytes)
        return StoredResponse(
            id=turn.id,
            tenant=caller.tenant,
            expires_at=now() + self._settings.file_ttl,
            is_background=turn.request.background,
        )
