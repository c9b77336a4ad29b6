"""The offline API."""

import logging
import math
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Self

from stanchion.inputs import PromptType
from stanchion.offline import bodies
from stanchion.offline.arguments import read_arguments
from stanchion.offline.bulk_call import BulkCall, Output
from stanchion.offline.engine_args import EngineArgs
from stanchion.offline.generation_call import GenerationCall, default_params, sampling_fields
from stanchion.offline.given_adapters import ForAdapters, listed_requests, read_adapters
from stanchion.offline.given_template import with_template
from stanchion.offline.local_fleet import FleetThread
from stanchion.offline.pooling_call import PoolingCall, pooling_fields
from stanchion.offline.progress import Bar, Progress
from stanchion.offline.transformers_tokenizer import Tokenizer, build_tokenizer
from stanchion.offline.vllm_only import check_arguments, refuse_if_set
from stanchion.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from stanchion.pooling_params import PoolingParams
from stanchion.sampling_params import SamplingParams
from stanchion_shared.wire.adapters import NamedAdapter
from stanchion_shared.wire.cards import Card

log = logging.getLogger(__name__)

Prompts = PromptType | Iterable[PromptType]
Conversation = Sequence[Mapping[str, Any]]
ForSampling = SamplingParams | Sequence[SamplingParams] | None
ForPooling = PoolingParams | Sequence[PoolingParams] | None


class LLM:
    """A model, served to this program by the same services as `stanchion serve` runs.

    `settings` are that command's flags, with underscores. The constructor returns once the model
    has loaded, and raises `StartupError` if it cannot be.

    A call gives one output for each prompt, in their order. One that failed has its `error` set.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._thread = FleetThread(read_arguments(model, settings))
        self._finalizer = weakref.finalize(self, self._thread.close)
        self._pipeline = self._thread.pipeline
        self._model = self._thread.run(self._pipeline.model(None))
        _, self._assets = self._thread.run(self._pipeline.fleet.model(None))
        self._with_template = lru_cache(2)(partial(with_template, self._model, self._assets))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the model's processes. Dropping the object, or leaving Python, does so too."""
        self._finalizer()

    def get_tokenizer(self) -> Tokenizer:
        """A copy, with the chat template. Changing it does not change what the model is given."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own values, in a new object."""
        return default_params(self._model.card)

    def reset_prefix_cache(self) -> bool:
        self._thread.run(self._pipeline.fleet.reset_prefix_caches())
        return True

    def generate(
        self,
        prompts: Prompts,
        sampling_params: ForSampling = None,
        *,
        use_tqdm: Bar = True,
        lora_request: ForAdapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_only: Any,
    ) -> list[RequestOutput]:
        """Continues one prompt or several."""
        self._begin("generate", vllm_only)
        listed = bodies.listed_prompts(prompts)
        options = sampling_fields(self._model, sampling_params, len(listed), tokenization_kwargs)
        requests = [
            fields | bodies.read_generator_prompt(prompt)
            for fields, prompt in zip(options, listed, strict=True)
        ]
        texts = [bodies.text_of(prompt) for prompt in listed]
        adapters = self._adapters(lora_request, len(listed))
        call = GenerationCall(self._pipeline, self._model, requests, texts, adapters)
        return self._run(call, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: ForSampling = None,
        use_tqdm: Bar = True,
        lora_request: ForAdapters = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_only: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or several, through the model's chat template."""
        self._begin("chat", vllm_only)
        as_parts = ["openai"] if self._model.card.images else []  # its template takes them anyway
        if chat_template_content_format not in ("auto", "string", *as_parts):
            raise ValueError(
                f"chat_template_content_format={chat_template_content_format!r} is not supported; "
                "leave it out, since a template gets each message's content as one string."
            )
        listed = bodies.listed_chats(messages)
        options = sampling_fields(self._model, sampling_params, len(listed), tokenization_kwargs)
        shared = {
            "tools": tools,
            "tool_choice": tool_choice,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template_kwargs": chat_template_kwargs,
        }
        requests = []
        for chat, fields in zip(listed, options, strict=True):
            num_top = fields["logprobs"]
            logprobs = {"logprobs": num_top is not None, "top_logprobs": num_top}
            requests.append(fields | shared | logprobs | {"messages": chat})
        model = self._model if chat_template is None else self._with_template(chat_template)
        adapters = self._adapters(lora_request, len(listed))
        call = GenerationCall(self._pipeline, model, requests, [None] * len(listed), adapters)
        return self._run(call, use_tqdm)

    def encode(
        self,
        prompts: Prompts,
        pooling_params: ForPooling = None,
        *,
        pooling_task: str | None = None,
        use_tqdm: Bar = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_only: Any,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """An array for each prompt: what `embed` or `classify` gives, or with no task /pooling."""
        if pooling_task not in (None, "embed", "classify"):
            raise ValueError(
                f'pooling_task={pooling_task!r} is not supported; use "embed" or "classify", which '
                "give one vector for a whole prompt."
            )
        self._begin(pooling_task or "encode", vllm_only)
        listed = bodies.listed_prompts(prompts)
        shared = bodies.tokenization_fields(tokenization_kwargs)
        shared |= bodies.given(task=pooling_task, truncate_prompt_tokens=truncate_prompt_tokens)
        options = pooling_fields(self._model, pooling_params, len(listed), shared, is_pair=False)
        requests = [
            fields | own | {"input": prompt}
            for fields, (prompt, own) in zip(options, map(bodies.read_prompt, listed), strict=True)
        ]
        return self._run(PoolingCall(self._pipeline, self._model, requests), use_tqdm)

    def embed(
        self, prompts: Prompts, pooling_params: ForPooling = None, **options: Any
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt. The options are those of `encode`."""
        return [
            EmbeddingRequestOutput(**_with(each, EmbeddingOutput(each.outputs.data.tolist())))
            for each in self.encode(prompts, pooling_params, pooling_task="embed", **options)
        ]

    def classify(
        self, prompts: Prompts, pooling_params: ForPooling = None, **options: Any
    ) -> list[ClassificationRequestOutput]:
        """The probability of each label, for each prompt. The options are those of `encode`."""
        return [
            ClassificationRequestOutput(
                **_with(each, ClassificationOutput(each.outputs.data.tolist()))
            )
            for each in self.encode(prompts, pooling_params, pooling_task="classify", **options)
        ]

    def score(
        self,
        data_1: Prompts,
        data_2: Prompts,
        *,
        pooling_params: ForPooling = None,
        use_tqdm: Bar = True,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_only: Any,
    ) -> list[ScoringRequestOutput]:
        """A score for each document of `data_2`, against the one query of `data_1` or its own."""
        template = vllm_only.pop("chat_template", None)
        refuse_if_set("chat_template in score()", template, "give it as LLM(chat_template=...)")
        self._begin("score", vllm_only)
        pairs = bodies.listed_pairs(data_1, data_2)
        shared = bodies.tokenization_fields(tokenization_kwargs)
        shared |= bodies.given(truncate_prompt_tokens=truncate_prompt_tokens)
        options = pooling_fields(self._model, pooling_params, len(pairs), shared, is_pair=True)
        requests = [
            fields | bodies.pair_fields(*pair) for fields, pair in zip(options, pairs, strict=True)
        ]
        return [
            ScoringRequestOutput(
                **_with(each, ScoringOutput(math.nan if each.error else each.outputs.data.item()))
            )
            for each in self._run(PoolingCall(self._pipeline, self._model, requests), use_tqdm)
        ]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return build_tokenizer(self._model.card, self._assets)

    def _begin(self, method: str, vllm_only: Mapping[str, object]) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This LLM has been closed; make a new one.")
        check_arguments(method, vllm_only)
        if self._model.card.images:
            bodies.refuse_processor_kwargs(vllm_only)
        if self._model.card.speech:
            raise ValueError(
                f"{self._model.name} is a speech model; run `stanchion serve` with it, and use "
                "/v1/audio/transcriptions."
            )
        if method not in (methods := _methods_of(card := self._model.card)):
            remedy = "" if card.encoder else ', or load it with runner="pooling"'
            raise ValueError(
                f"{card.model} is not a model for {method}(); call "
                f"{' or '.join(f'{each}()' for each in methods)}{remedy}."
            )

    def _adapters(self, given: ForAdapters, num_prompts: int) -> list[NamedAdapter | None]:
        requests, loader = listed_requests(given, num_prompts), self._pipeline.fleet.adapter_loader
        return self._thread.run(read_adapters(loader, self._model.card.model, requests))

    def _run(self, call: BulkCall[Output], bar: Bar) -> list[Output]:
        with Progress(len(call.bodies), bar=bar) as progress:
            outputs = self._thread.run(call.run(progress))
        if failed := [(output.request_id, output.error) for output in outputs if output.error]:
            position, problem = failed[0]
            log.warning(
                "%d of %d prompts failed, the first at position %s with %s; see `.error`",
                *(len(failed), len(outputs), position, problem.code),
            )
        return outputs


def _methods_of(card: Card) -> tuple[str, ...]:
    if (traits := card.encoder) is None:
        return "generate", "chat"
    if traits.task == "embed":
        return "embed", "score", "encode"
    return ("score", "classify", "encode") if traits.width == 1 else ("classify", "encode")


def _with(output: PoolingRequestOutput[PoolingOutput], result: object) -> dict[str, Any]:
    """Its fields, with another form of its result."""
    return vars(output) | {"outputs": result}
