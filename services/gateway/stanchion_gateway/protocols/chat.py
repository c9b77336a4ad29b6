"""/v1/chat/completions."""

from functools import partial

from stanchion_gateway.dialects.parser import CallPiece
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.protocols.adapter import Endpoint, Generate, Json
from stanchion_gateway.protocols.openai.choices import ChoicesWriter
from stanchion_gateway.protocols.openai.conversation import ChatOptions, Conversation
from stanchion_gateway.protocols.openai.custom_tools import InputReader
from stanchion_gateway.protocols.openai.logprobs import chat_logprobs, prompt_logprobs
from stanchion_gateway.protocols.shapes import PositiveCount


class ChatRequest(ChatOptions, Conversation):
    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None

    def translate(self, max_depth: int) -> Generate:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs; set logprobs to true")
        left_out = self._hints()
        task = self._task(
            max_depth,
            prompt=self.chat(left_out),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            names=self.field_names(),
            ignored=left_out.notes,
            images=left_out.images,
        )
        return Generate(task, partial(ChatWriter, self))


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    request: ChatRequest

    def __init__(self, request: ChatRequest, plan: Plan) -> None:
        super().__init__(request, plan)
        self._custom_names = {
            t.custom.name for t in request.tools if t.type == "custom" and t.custom
        }
        self._inputs: dict[tuple[int, int], InputReader] = {}  # by choice and call

    def reply(self, answers: list[Delta], usage: Usage) -> Json:
        reply = super().reply(answers, usage)
        if self.request.prompt_logprobs is not None:
            reply["prompt_logprobs"] = prompt_logprobs(self.plan, answers[0])
        return reply

    def finish_reason(self, delta: Delta) -> str | None:
        is_older = delta.finish_reason == "tool_calls" and self.request.functions
        return "function_call" if is_older else delta.finish_reason

    def choice(self, answer: Delta) -> Json:
        message: Json = {"role": "assistant", "content": answer.content, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.calls:
            message["content"] = answer.content or None
            message |= self._calls(answer, is_chunk=False)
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
            change |= self._calls(delta, is_chunk=True)
        return {"delta": change, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        if not delta.logprobs:
            return None
        return {"content": chat_logprobs(self.request, self.plan, delta), "refusal": None}

    def _calls(self, delta: Delta, *, is_chunk: bool) -> Json:
        calls = [
            ({"index": piece.index} if is_chunk else {}) | self._call(delta.index, piece)
            for piece in delta.calls
        ]
        if self.request.functions:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _call(self, choice: int, piece: CallPiece) -> Json:
        if piece.id is not None and piece.name in self._custom_names:
            self._inputs[choice, piece.index] = InputReader()
        if reader := self._inputs.get((choice, piece.index)):
            kind, written = "custom", {"input": reader.feed(piece.arguments)}
        else:
            kind, written = "function", {"arguments": piece.arguments}
        if piece.id is None:
            return {kind: written}
        return {"id": piece.id, "type": kind, kind: {"name": piece.name, **written}}


ENDPOINT = Endpoint("chat_completions", ["/v1/chat/completions"], [ChatRequest], in_batches=True)
