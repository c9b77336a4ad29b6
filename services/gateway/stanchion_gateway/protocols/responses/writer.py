"""The replies and events of /v1/responses."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.protocols.adapter import Json, Writer, parsed_arguments
from stanchion_gateway.protocols.opaque_thinking import encode_thinking
from stanchion_gateway.protocols.openai.custom_tools import InputReader
from stanchion_gateway.protocols.openai.logprobs import chat_logprobs
from stanchion_gateway.protocols.responses import ids
from stanchion_gateway.protocols.responses.event_stream import EventStream
from stanchion_gateway.protocols.responses.toolbox import SEARCH, Toolbox
from stanchion_shared.errors import Problem

if TYPE_CHECKING:
    from stanchion_gateway.protocols.responses.request import ResponsesRequest

_ECHOED = ("instructions", "max_output_tokens", "parallel_tool_calls", "truncation", "background")
_CALLS = {"function": "function_call", "custom": "custom_tool_call", SEARCH: "tool_search_call"}
_TEXT_EVENTS = {  # a search has none
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class Kept(NamedTuple):
    """A response that can be asked for again."""

    id: str
    created_at: int


@dataclass
class _Item:
    """One output item, while it is being written."""

    kind: str
    id: str
    place: Json  # the fields by which an event points at this item's text
    call: Json  # the fields that name a call; empty for thinking and text
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    reader: InputReader | None = None  # of a custom tool's call

    def written(self) -> Json:
        """Of a call."""
        text = "".join(self.texts)
        if self.kind == _CALLS[SEARCH]:
            return {"arguments": parsed_arguments(text)}
        return {"input" if self.reader else "arguments": text}

    def part(self) -> Json:
        text = "".join(self.texts)
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def render(self, status: str) -> Json:
        item = {"id": self.id, "type": self.kind, "status": status}
        if self.call:
            return item | self.call | self.written()
        own: Json = {"summary": []} if self.kind == "reasoning" else {"role": "assistant"}
        return item | own | {"content": [] if status == "in_progress" else [self.part()]}


class ResponsesWriter(Writer):
    """A whole reply is built by the same steps as a stream, whose events are then dropped."""

    id_prefix = "resp_"

    def __init__(
        self, request: "ResponsesRequest", toolbox: Toolbox, plan: Plan, kept: Kept | None = None
    ) -> None:
        super().__init__(plan)
        self.id, self.created = kept or (ids.new_recent_id(), self.created)
        self._is_kept = kept is not None
        self._request = request
        self._origins = toolbox.origins
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._unsent_logprobs: list[Json] = []
        self._status = "queued" if request.background else "in_progress"
        self._completed_at: int | None = None
        self._has_begun = False
        self._stream = EventStream()
        self._emit = self._stream.emit

    def reply(self, answers: list[Delta], usage: Usage) -> Json:
        self._add(answers[0])
        return self.response(usage)

    def queued_events(self) -> bytes:
        """With which a background response begins."""
        self._emit("response.created", response=self.response())
        self._emit("response.queued", response=self.response())
        return self._stream.take()

    def events(self, deltas: list[Delta], usage: Callable[[], Usage]) -> bytes:
        self._begin()
        for delta in deltas:
            self._add(delta)
        return self._stream.take()

    def last_events(self, usage: Usage) -> bytes:
        self._emit(f"response.{self._status}", response=self.response(usage))
        return self._stream.take()

    def error_events(self, problem: Problem) -> bytes:
        self._begin()
        self._stream.emit_failure(self.response(), problem)
        return self._stream.take()

    def _begin(self) -> None:
        if self._has_begun:
            return
        if self._status != "queued":
            self._emit("response.created", response=self.response())
        self._status, self._has_begun = "in_progress", True
        self._emit("response.in_progress", response=self.response())

    def _add(self, delta: Delta) -> None:
        if delta.reasoning:
            self._write(self._current("reasoning"), delta.reasoning)
        if delta.logprobs:
            self._unsent_logprobs += chat_logprobs(self._request, self.plan, delta)
        if delta.content:
            self._write(self._current("message"), delta.content)
        for piece in delta.calls:
            if piece.id:
                self._open_call(piece.id, piece.name or "")
            item = self._item
            assert item is not None
            if text := item.reader.feed(piece.arguments) if item.reader else piece.arguments:
                self._write(item, text)
        if delta.finish_reason:
            if self._item is None:
                self._open("message")
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            self._completed_at = int(time.time()) if self._status == "completed" else None
            self._close(self._status)

    def _current(self, kind: str) -> _Item:
        return self._item if self._item and self._item.kind == kind else self._open(kind)

    def _open_call(self, call_id: str, flat_name: str) -> None:
        kind, name, namespace = self._origins[flat_name]
        call = {"execution": "client"} if kind == SEARCH else {"name": name}
        group = {"namespace": namespace} if namespace else {}
        self._open(_CALLS[kind], {"call_id": call_id} | call | group)

    def _open(self, kind: str, call: Json | None = None) -> _Item:
        self._close("completed")
        index = len(self._output)
        item_id = ids.item_id(self.id, kind, index)
        place = {"item_id": item_id, "output_index": index} | ({} if call else {"content_index": 0})
        self._item = item = _Item(kind, item_id, place, call or {})
        item.reader = InputReader() if kind == "custom_tool_call" else None
        self._emit(
            "response.output_item.added", output_index=index, item=item.render("in_progress")
        )
        if not call:
            self._emit("response.content_part.added", **place, part=item.part())
        return item

    def _write(self, item: _Item, text: str) -> None:
        item.texts.append(text)
        own = {"logprobs": self._take_logprobs(item)} if item.kind == "message" else {}
        if events := _TEXT_EVENTS.get(item.kind):
            self._emit(f"{events}.delta", **item.place, delta=text, **own)

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is None:
            return
        events, text = _TEXT_EVENTS.get(item.kind), "".join(item.texts)
        if item.call and events:
            self._emit(f"{events}.done", **item.place, name=item.call["name"], **item.written())
        elif events:
            own = {}
            if item.kind == "message":
                self._take_logprobs(item)
                own = {"logprobs": item.logprobs}
            self._emit(f"{events}.done", **item.place, text=text, **own)
            self._emit("response.content_part.done", **item.place, part=item.part())
        rendered = item.render(status)
        if item.kind == "reasoning" and "reasoning.encrypted_content" in self._request.include:
            rendered["encrypted_content"] = encode_thinking(text)
        self._emit("response.output_item.done", output_index=len(self._output), item=rendered)
        self._output.append(rendered)

    def _take_logprobs(self, item: _Item) -> list[Json]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        item.logprobs += taken
        return taken

    def response(self, usage: Usage | None = None) -> Json:
        sampling, is_cut = self.plan.specs[0].sampling, self._status == "incomplete"
        request, choice = self._request, self._request.tool_choice
        response = {name: getattr(request, name) for name in _ECHOED} | {
            "tools": [tool.echoed() for tool in request.tools if not tool.is_hosted],
            "tool_choice": choice if isinstance(choice, str) else choice.echoed(),
            "previous_response_id": request.previous_response_id or None,
            "metadata": request.metadata,
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": self._completed_at,
            "model": self.plan.model.name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "text": {"format": self._text_format()},
            "store": self._is_kept,
        }
        if self.plan.model.adapter:  # its name alone does not tell which
            response["system_fingerprint"] = self.plan.model.fingerprint()
        return response | {"usage": _usage(usage)} if usage else response

    def _text_format(self) -> Json:
        form = self._request.text.format
        if form.type == "text" and (constraint := self.plan.layout.content) and constraint.is_json:
            # It was asked for in one of chat's fields.
            source = constraint.grammar.source
            schema = msgspec.json.decode(source) if source else None
            form = form.model_validate({"type": constraint.grammar.kind, "schema": schema})
        return form.model_dump(by_alias=True) if form.type == "json_schema" else {"type": form.type}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.num_prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.num_completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
        "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
    }
