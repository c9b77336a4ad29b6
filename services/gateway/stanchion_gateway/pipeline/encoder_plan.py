"""Turns a request into sequences, and says how their vectors become its reply.

This tokenizes, so call it off the event loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, cast

from stanchion_gateway.dispatch.fleet import ServedModel
from stanchion_gateway.pipeline import vectors as replies
from stanchion_gateway.pipeline.abilities import require_encoder
from stanchion_gateway.pipeline.encoder_inputs import Inputs
from stanchion_gateway.pipeline.vectors import Vectors
from stanchion_gateway.protocols.pooling import (
    EmbeddingRequest,
    EncoderRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from stanchion_gateway.text.codec import Codec
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.cards import EncoderTraits
from stanchion_shared.wire.sequences import SequenceSpec


@dataclass(frozen=True)
class PoolingJob:
    model: ServedModel
    operation: str  # "embeddings", "pooling", "score" or "rerank"
    specs: list[SequenceSpec]
    write: Callable[[Vectors], dict[str, Any]]  # the reply's own fields, from a row for each spec
    warning: str | None = None

    @property
    def num_tokens(self) -> int:
        return sum(len(spec.prompt_ids) for spec in self.specs)


@dataclass(frozen=True)
class PoolingPlanner:
    model: ServedModel
    codec: Codec
    max_inputs: int

    def plan(self, request: EmbeddingRequest | ScoreRequest | RerankRequest) -> PoolingJob:
        if isinstance(request, EmbeddingRequest):
            return self._vectors(request)
        return self._score(request) if isinstance(request, ScoreRequest) else self._rerank(request)

    def _vectors(self, request: EmbeddingRequest) -> PoolingJob:
        card = self.model.card
        task = request.task if isinstance(request, PoolingRequest) else "embed"
        traits = require_encoder(card, "classify" if task == "score" else task or "pool")
        _check_dimensions(request.dimensions, traits, card.model)
        given = request.input
        is_one = isinstance(given, str) or (given and isinstance(given[0], int))
        items = cast(list[Any], [given] if is_one else given)
        self._check_count(len(items), "input")
        inputs = Inputs(card, self.codec, request.truncate_prompt_tokens)
        are_texts = isinstance(items[0], str)
        for index, token_ids in enumerate(inputs.tokenize(items, "input") if are_texts else items):
            self.codec.check_token_ids(token_ids, "input")
            inputs.add(
                token_ids, "input", index, is_framed=are_texts and request.add_special_tokens
            )
        operation = "pooling" if isinstance(request, PoolingRequest) else "embeddings"
        write = partial(replies.vectors, request, traits)
        return PoolingJob(self.model, operation, inputs.specs, write)

    def _score(self, request: ScoreRequest) -> PoolingJob:
        firsts, seconds = (
            [t] if isinstance(t, str) else t for t in (request.text_1, request.text_2)
        )
        inputs = Inputs(self.model.card, self.codec, request.truncate_prompt_tokens)
        score = self._add_pairs(request, inputs, firsts, seconds, ("text_1", "text_2"))
        return PoolingJob(self.model, "score", inputs.specs, lambda v: replies.scores(score(v)))

    def _rerank(self, request: RerankRequest) -> PoolingJob:
        # Jina and Cohere cut what is too long, so their clients have no way to ask for it.
        inputs = Inputs(self.model.card, self.codec, request.truncate_prompt_tokens or -1)
        params, most = ("query", "documents"), request.max_tokens_per_doc
        score = self._add_pairs(request, inputs, [request.query], request.documents, params, most)
        warning = None
        if inputs.truncated and not request.truncate_prompt_tokens:
            warning = (
                f"{len(inputs.truncated)} of the inputs had to be cut to {inputs.limit} tokens."
            )
        return PoolingJob(
            self.model,
            "rerank",
            inputs.specs,
            lambda v: replies.ranking(request, score(v)),
            warning,
        )

    def _add_pairs(
        self,
        request: EncoderRequest,
        inputs: Inputs,
        firsts: list[str],
        seconds: list[str],
        params: tuple[str, str],
        max_second_tokens: int | None = None,
    ) -> Callable[[Vectors], list[float]]:
        """Returns the function that gives each pair's score."""
        traits = require_encoder(self.model.card, "score")
        self._check_count(len(seconds), params[1])
        if len(firsts) not in (1, len(seconds)):
            raise bad_request(
                f"{params[0]} must be one text, or as many as {params[1]} ({len(seconds)}), "
                f"got {len(firsts)}.",
                param=params[0],
            )
        first_ids = inputs.tokenize(firsts, params[0])
        second_ids = (ids[:max_second_tokens] for ids in inputs.tokenize(seconds, params[1]))
        if traits.task == "embed":
            for param, side in zip(params, (first_ids, second_ids), strict=True):
                for index, token_ids in enumerate(side):
                    inputs.add(token_ids, param, index)
            return partial(replies.cosines, len(firsts))
        if len(firsts) == 1:
            first_ids = repeat(next(first_ids), len(seconds))
        for index, (first, second) in enumerate(zip(first_ids, second_ids, strict=True)):
            inputs.add_pair(first, second, params[1], index)
        return lambda logits: replies.activate(logits, request, traits)[:, 0].tolist()

    def _check_count(self, count: int, param: str) -> None:
        if count == 0:
            raise bad_request(f"{param} is empty; give at least one text.", param=param)
        if count > self.max_inputs:
            message = f"{param} must have at most {self.max_inputs} items, got {count}."
            raise bad_request(message, param=param, code="limit_exceeded")


def _check_dimensions(dimensions: int | None, traits: EncoderTraits, model: str) -> None:
    if dimensions is None or dimensions == traits.width:
        return
    if not traits.can_shorten:
        reason = f"{model} was not trained for shorter vectors, so dimensions must be"
    elif dimensions > traits.width:
        reason = "dimensions must be at most"
    else:
        return
    raise bad_request(f"{reason} {traits.width}, got {dimensions}.", param="dimensions")
