"""One call of `LLM.generate` or `LLM.chat`."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from stanchion.offline.bodies import (
    PICTURES,
    Body,
    as_received,
    checked,
    for_each_prompt,
    require_one_prompt,
    tokenization_fields,
)
from stanchion.offline.bulk_call import CALLER, BulkCall
from stanchion.offline.given_images import PictureFiles
from stanchion.outputs import CompletionOutput, Logprob, RequestOutput
from stanchion.sampling_params import SamplingParams
from stanchion_gateway.batches.pacing import BUSY_STATUSES
from stanchion_gateway.pipeline.answer import Delta
from stanchion_gateway.pipeline.events import Usage
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.plan import NEUTRAL_SAMPLING, Plan, plan_generation
from stanchion_gateway.pipeline.stages import Pipeline, offload
from stanchion_gateway.pipeline.tasks import Chat, GenerationTask
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.protocols.completions import CompletionRequest
from stanchion_gateway.protocols.openai.logprobs import ranked
from stanchion_gateway.protocols.shapes import validate
from stanchion_gateway.text.codec import Codec
from stanchion_shared.errors import Problem
from stanchion_shared.wire.adapters import NamedAdapter
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.sequences import TokenLogprobs

_QUEUE_FULL = frozenset({429})
# They guard a server from its clients. A photo as PNG, which is our doing, can pass them.
_NO_BYTE_LIMITS = {"max_image_bytes": 2**31, "max_body_bytes": 2**40}


def default_params(card: Card) -> SamplingParams:
    values: Body = dict(NEUTRAL_SAMPLING)
    for name, value in card.generation_defaults.items():
        values[name] = int(value) if name in ("top_k", "max_tokens") else value
    return SamplingParams(**values)


def sampling_fields(
    model: Model,
    params: SamplingParams | Sequence[SamplingParams] | None,
    num_prompts: int,
    tokenization_kwargs: Mapping[str, Any] | None,
) -> list[Body]:
    """For each prompt, its request's other fields."""
    shared = tokenization_fields(tokenization_kwargs)
    checked(CompletionRequest, shared | {"prompt": ""})
    if params is None:  # a request without a limit gets the model's own, if that has one
        has_limit = "max_tokens" in model.card.generation_defaults
        limit = {"max_tokens": None} if has_limit else {}
        return [SamplingParams().request_fields() | shared | limit] * num_prompts

    def read(each: SamplingParams) -> Body:
        most = model.card.context_length if each.max_tokens is None else each.max_tokens
        return each.request_fields() | shared | {"max_tokens": most}

    return for_each_prompt(params, SamplingParams, num_prompts, read)


class GenerationCall(BulkCall[RequestOutput]):
    def __init__(
        self,
        pipeline: Pipeline,
        model: Model,
        bodies: list[Body],
        texts: list[str | None],
        adapters: list[NamedAdapter | None],
    ) -> None:
        """`texts` are what the outputs give as their prompts. A chat's is what was rendered."""
        for body, adapter in zip(bodies, adapters, strict=True):
            body["model"] = adapter.name if adapter else None  # so that they run together
        model = replace(model, settings=model.settings.model_copy(update=_NO_BYTE_LIMITS))
        super().__init__(pipeline, model, bodies)
        self._adapters = adapters
        self._pictures = PictureFiles()
        self._texts = texts
        self._turn = asyncio.Lock()  # first come first served, so the queue keeps our order

    async def _answer(self, position: int) -> RequestOutput:
        planning = asyncio.create_task(self._plan(position))

        async def run_plan() -> tuple[list[Delta], Usage]:
            async with AsyncExitStack() as stack:
                async with self._turn:
                    admit = partial(self._pipeline.start, await planning, f"prompt-{position}")
                    run = await self._persist(
                        lambda: stack.enter_async_context(admit()), _QUEUE_FULL
                    )
                return await run.read_all(), run.usage()

        try:
            # A refusal can also come late.
            answers, usage = await self._persist(run_plan, BUSY_STATUSES)
        finally:
            planning.cancel()
        plan, codec = planning.result(), self._model.codec
        prompt_ids = plan.specs[0].prompt_ids
        is_chat = isinstance(plan.task.prompt, Chat)
        return RequestOutput(
            str(position),
            codec.decode(prompt_ids) if is_chat else self._texts[position],
            prompt_ids,
            [_completion_output(answer, codec) for answer in answers],
            usage.num_cached_tokens,
            prompt_logprobs=await offload(
                partial(_prompt_logprobs, plan, answers[0]), bool(answers[0].prompt_logprobs)
            ),
        )

    def _failure(self, position: int, problem: Problem) -> RequestOutput:
        answer = CompletionOutput(0, "", [], "error")
        return RequestOutput(str(position), self._texts[position], [], [answer], error=problem)

    async def _plan(self, position: int) -> Plan:
        model = self._model.with_adapter(self._adapters[position])
        task = await asyncio.to_thread(self._task, self.bodies[position])
        task = await self._pipeline.load_images(model, task, CALLER)
        return await asyncio.to_thread(plan_generation, model, task, CALLER)

    def _task(self, given: Body) -> GenerationTask:
        settings = self._model.settings
        if "messages" in given:
            messages = self._pictures.with_urls(given["messages"])
            body = as_received(given | {"messages": messages}, settings)
            return validate(ChatRequest, body).translate(settings.max_json_depth).task
        body = as_received(given | {PICTURES: None}, settings)
        require_one_prompt(body["prompt"], "prompt")
        task = validate(CompletionRequest, body).translate(settings.max_json_depth).task
        pictures = given.get(PICTURES)
        return task if pictures is None else replace(task, images=self._pictures.images(pictures))


def _completion_output(answer: Delta, codec: Codec) -> CompletionOutput:
    scored = zip(answer.token_ids, answer.logprobs, strict=False)  # none, unless asked for
    logprobs = [_by_token(token_id, entry, codec) for token_id, entry in scored]
    return CompletionOutput(
        answer.index,
        answer.content,
        answer.token_ids,
        answer.finish_reason,
        answer.stop_reason,
        logprobs=logprobs or None,
        cumulative_logprob=sum(entry.logprob for entry in answer.logprobs) if logprobs else None,
        reasoning=answer.reasoning,
        tool_calls=[
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in answer.calls
        ],
    )


def _prompt_logprobs(plan: Plan, first: Delta) -> list[dict[int, Logprob] | None] | None:
    if plan.task.prompt_logprobs is None:
        return None
    scored = zip(plan.specs[0].prompt_ids[1:], first.prompt_logprobs or (), strict=True)
    return [None, *(_by_token(token_id, entry, plan.model.codec) for token_id, entry in scored)]


def _by_token(chosen_id: int, entry: TokenLogprobs, codec: Codec) -> dict[int, Logprob]:
    return {
        token_id: Logprob(logprob, rank, codec.token_text(token_id))
        for token_id, (logprob, rank) in ranked(chosen_id, entry, len(entry.top)).items()
    }
