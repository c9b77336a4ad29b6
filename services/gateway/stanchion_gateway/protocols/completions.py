"""The wire format of /v1/completions."""

from collections import defaultdict

from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.plan import Job, split_prompts
from stanchion_gateway.protocols.openai.choices import ChoicesWriter, Json
from stanchion_gateway.protocols.openai.logprobs import CompletionLogprobs
from stanchion_gateway.protocols.openai.options import CompletionRequest


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, job: Job, request: CompletionRequest) -> None:
        super().__init__(job)
        self._request = request
        self._prompts = split_prompts(request)
        self._logprobs = defaultdict[int, CompletionLogprobs](lambda: CompletionLogprobs(job))

    def choice(self, answer: Delta) -> Json:
        return self.chunk_choice(answer, is_first=True)

    def chunk_choice(self, delta: Delta, *, is_first: bool) -> Json:
        echoed = self._prompt_text(delta.index) if is_first and self._request.echo else None
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = self._logprobs[delta.index].spell(delta, echoed)
        return {"text": (echoed or "") + delta.content, "logprobs": logprobs}

    def _prompt_text(self, index: int) -> str:
        prompt = self._prompts[index // self._request.n]
        if isinstance(prompt, str) and not self._request.truncate_prompt_tokens:
            return prompt
        return self.job.codec.decode(self.job.specs[index].prompt_ids)
