"""/v1/chat/completions."""

from functools import partial

from stanchion_gateway.dialects.parser import CallPiece
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.protocols.adapter import Endpoint, Generate, Json
from stanchion_gateway.protocols.openai.choices import ChoicesWriter
from stanchion_gateway.protocols.openai.conversation import CHAT_NAMES, ChatOptions, Conversation
from stanchion_gateway.protocols.openai.logprobs import chat_logprobs
from stanchion_gateway.protocols.shapes import PositiveCount


class ChatRequest(ChatOptions, Conversation):
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None

    def translate(self, max_depth: int) -> Generate:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs; set logprobs to true")
        task = self._task(
            max_depth,
            prompt=self.chat(),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            names=CHAT_NAMES,
        )
        return Generate(task, partial(ChatWriter, self))


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, answer: Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.content or None
            message["tool_calls"] = [_call(call) for call in answer.calls]
        return {"message": message, "logprobs": self._logprobs(answer)}

    def chunk_choice(self, delta: Delta, *, is_first: bool) -> Json:
        change: Json = {}
        if is_first:
            change = {"role": "assistant", "content": None if delta.calls else ""}
        if delta.content:
            change["content"] = delta.content
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if delta.calls:
            change["tool_calls"] = [{"index": call.index, **_call(call)} for call in delta.calls]
        return {"delta": change, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not delta.logprobs:
            return None
        return {"content": chat_logprobs(self.request, self.plan, delta), "refusal": None}


def _call(piece: CallPiece) -> Json:
    if piece.id is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": piece.id, "type": "function", "function": function}


ENDPOINT = Endpoint("chat_completions", ["/v1/chat/completions"], [ChatRequest], in_batches=True)
