"""The envelope of chat and plain completions."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.protocols.adapter import Json, Writer, encode
from stanchion_gateway.protocols.errors import error_body
from stanchion_gateway.protocols.openai.options import GenerationRequest
from stanchion_shared.errors import Problem


class ChoicesWriter(Writer):
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, plan: Plan) -> None:
        super().__init__(plan)
        self.request = request
        options = request.stream_options
        is_forced = plan.model.settings.enable_force_include_usage
        self._includes_usage = is_forced or options.include_usage
        self._repeats_usage = is_forced or (
            options.include_usage and options.continuous_usage_stats
        )
        self._started: set[int] = set()
        self._fingerprints: frozenset[str] = frozenset()
        self._chunk_start = self._start_of_chunks()

    @abstractmethod
    def choice(self, answer: Delta) -> Json:
        """The fields of a whole answer that are this format's own."""

    @abstractmethod
    def chunk_choice(self, delta: Delta, *, is_first: bool) -> Json: ...

    def finish_reason(self, delta: Delta) -> str | None:
        return delta.finish_reason

    def reply(self, answers: list[Delta], usage: Usage) -> Json:
        self._note_workers(answers)
        choices = [self._complete(self.choice(answer), answer, True) for answer in answers]
        return self._head(self.reply_object) | {"choices": choices, "usage": _usage(usage)}

    def events(self, deltas: list[Delta], usage: Callable[[], Usage]) -> bytes:
        chunk_end = self._end_with(usage()) if self._repeats_usage else b"]}\n\n"
        self._note_workers(deltas)
        parts = []
        for delta in deltas:
            if self._is_worth_sending(delta):
                is_first = delta.index not in self._started
                self._started.add(delta.index)
                choice = self._complete(
                    self.chunk_choice(delta, is_first=is_first), delta, is_first
                )
                parts += [self._chunk_start, encode(choice), chunk_end]
        return b"".join(parts)

    def last_events(self, usage: Usage) -> bytes:
        chunk = self._chunk_start + self._end_with(usage) if self._includes_usage else b""
        return chunk + b"data: [DONE]\n\n"

    def error_events(self, problem: Problem) -> bytes:
        return b"data: " + encode(error_body(problem)) + b"\n\ndata: [DONE]\n\n"

    def _is_worth_sending(self, delta: Delta) -> bool:
        return bool(
            delta.content
            or delta.reasoning
            or delta.calls
            or delta.finish_reason
            or delta.logprobs
            or delta.prompt_logprobs
            or (self.request.return_token_ids and delta.token_ids)
        )

    def _complete(self, choice: Json, delta: Delta, is_first: bool) -> Json:
        choice["index"] = delta.index
        choice["finish_reason"] = self.finish_reason(delta)
        if delta.stop_reason is not None:
            choice["stop_reason"] = delta.stop_reason
        if self.request.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if is_first:
                choice["prompt_token_ids"] = self.plan.specs[delta.index].prompt_ids
        return choice

    def _note_workers(self, deltas: list[Delta]) -> None:
        for delta in deltas:
            if not delta.fingerprints <= self._fingerprints:
                self._fingerprints |= delta.fingerprints
                self._chunk_start = self._start_of_chunks()

    def _start_of_chunks(self) -> bytes:
        return b"data: " + encode(self._head(self.chunk_object))[:-1] + b',"choices":['

    def _head(self, kind: str) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.plan.model.name,
            "system_fingerprint": self.plan.model.fingerprint("+".join(sorted(self._fingerprints))),
        }

    @staticmethod
    def _end_with(usage: Usage) -> bytes:
        return b'],"usage":' + encode(_usage(usage)) + b"}\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_completion_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
    }
