"""The replies, events and errors of /v1/messages."""

from collections.abc import Callable
from typing import Literal

from stanchion_gateway.dialects.parser import CallPiece
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.protocols.adapter import Json, Writer, named_event, parsed_arguments
from stanchion_gateway.protocols.opaque_thinking import encode_thinking
from stanchion_shared.errors import Problem

_Kind = Literal["thinking", "text", "tool_use"]
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(problem: Problem) -> Json:
    fallback = "api_error" if problem.status >= 500 else "invalid_request_error"
    error = {"type": _ERROR_TYPES.get(problem.status, fallback), "message": problem.message}
    details = {"error_code": problem.code, "param": problem.param}
    return {"type": "error", "error": error | {"details": details}}


class MessagesWriter(Writer):
    id_prefix = "msg_"
    keep_alive = named_event({"type": "ping"})

    def __init__(self, plan: Plan, *, hides_thinking: bool) -> None:
        super().__init__(plan)
        self._hides_thinking = hides_thinking  # which then travels in the signature
        self._hidden: list[str] = []
        self._last: Delta | None = None
        self._kind: _Kind | None = None  # of the open block
        self._index = -1
        self._events: list[Json] = []

    def reply(self, answers: list[Delta], usage: Usage) -> Json:
        [answer], content = answers, list[Json]()
        if answer.reasoning:
            shown, hidden = answer.reasoning, ""
            if self._hides_thinking:
                shown, hidden = hidden, shown
            signature = encode_thinking(hidden)
            content.append({"type": "thinking", "thinking": shown, "signature": signature})
        if answer.content or not (content or answer.calls):
            content.append({"type": "text", "text": answer.content})
        content += [_tool_use(call, parsed_arguments(call.arguments)) for call in answer.calls]
        return self._message(usage) | {"content": content} | self._ending(answer)

    def events(self, deltas: list[Delta], usage: Callable[[], Usage]) -> bytes:
        if self._last is None:
            self._events.append({"type": "message_start", "message": self._message(usage())})
        for delta in deltas:
            self._add(delta)
            self._last = delta
        return self._take_events()

    def last_events(self, usage: Usage) -> bytes:
        assert self._last is not None
        if self._kind is None:
            self._open("text", {"type": "text", "text": ""})
        self._close()
        ending = {"delta": self._ending(self._last), "usage": _usage(usage)}
        self._events += [{"type": "message_delta"} | ending, {"type": "message_stop"}]
        return self._take_events()

    def error_events(self, problem: Problem) -> bytes:
        return named_event(error_body(problem))

    def _add(self, delta: Delta) -> None:
        if delta.reasoning:
            if self._kind != "thinking":
                self._open("thinking", {"type": "thinking", "thinking": "", "signature": ""})
            if self._hides_thinking:
                self._hidden.append(delta.reasoning)
            else:
                self._write(type="thinking_delta", thinking=delta.reasoning)
        if delta.content:
            if self._kind != "text":
                self._open("text", {"type": "text", "text": ""})
            self._write(type="text_delta", text=delta.content)
        for piece in delta.calls:
            if piece.id:
                self._open("tool_use", _tool_use(piece, {}))
            if piece.arguments:
                self._write(type="input_json_delta", partial_json=piece.arguments)

    def _open(self, kind: _Kind, block: Json) -> None:
        self._close()
        self._kind, self._index = kind, self._index + 1
        self._emit("content_block_start", content_block=block)

    def _write(self, **delta: str) -> None:
        self._emit("content_block_delta", delta=delta)

    def _close(self) -> None:
        if self._kind == "thinking":
            self._write(type="signature_delta", signature=encode_thinking("".join(self._hidden)))
        if self._kind is not None:
            self._emit("content_block_stop")

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "index": self._index, **fields})

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(map(named_event, events))

    def _message(self, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.plan.model.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _ending(self, last: Delta) -> Json:
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        reason = "tool_use" if last.finish_reason == "tool_calls" else "end_turn"
        if last.finish_reason == "length":
            had_room = self.plan.specs[0].max_tokens == self.plan.task.max_tokens
            reason = "max_tokens" if had_room else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}


def _tool_use(call: CallPiece, arguments: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> Json:
    """Here the three kinds of input token add up to the prompt."""
    return {
        "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
        "cache_read_input_tokens": usage.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.num_completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.num_reasoning_tokens},
    }
