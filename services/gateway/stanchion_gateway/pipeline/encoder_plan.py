"""Turns an encoder's task into sequences, and says how their vectors become its results.

This tokenizes, so call it off the event loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.encoder_inputs import Inputs
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import EncoderTask, PoolingTask, ScoreTask
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.cards import Card, EncoderTraits
from stanchion_shared.wire.sequences import SequenceSpec

Vectors = NDArray[np.float32]  # [sequences, width]


@dataclass(frozen=True)
class EncoderPlan:
    card: Card
    task: EncoderTask
    specs: list[SequenceSpec]
    finish: Callable[[Vectors], Vectors]  # gives a vector for each input, or a score for each pair
    warning: str = ""

    @property
    def num_tokens(self) -> int:
        return sum(len(spec.prompt_ids) for spec in self.specs)


def plan_encoding(model: Model, task: EncoderTask) -> EncoderPlan:
    return (
        _plan_vectors(model, task) if isinstance(task, PoolingTask) else _plan_scores(model, task)
    )


def _plan_vectors(model: Model, task: PoolingTask) -> EncoderPlan:
    traits = model.require_encoder(task.work)
    _check_dimensions(task.dimensions, traits, model.card.model)
    items: list[Any] = task.inputs
    _check_count(model, len(items), "input")
    inputs = Inputs(model, task.truncate_prompt_tokens)
    are_texts = isinstance(items[0], str)
    for index, token_ids in enumerate(inputs.tokenize(items, "input") if are_texts else items):
        model.codec.check_token_ids(token_ids, "input")
        inputs.add(token_ids, "input", index, is_framed=are_texts and task.add_special_tokens)
    return EncoderPlan(
        model.card, task, inputs.specs, lambda v: _activate(v[:, : task.dimensions], task, traits)
    )


def _plan_scores(model: Model, task: ScoreTask) -> EncoderPlan:
    cuts = task.cuts_unasked and not task.truncate_prompt_tokens
    inputs = Inputs(model, -1 if cuts else task.truncate_prompt_tokens)
    traits, (first_name, second_name) = model.require_encoder("score"), task.names
    num_firsts, num_pairs = len(task.firsts), len(task.seconds)
    _check_count(model, num_pairs, second_name)
    if num_firsts not in (1, num_pairs):
        rule = f"must be one text, or as many as {second_name} ({num_pairs})"
        raise bad_field(first_name, f"{rule}, got {num_firsts}")
    firsts = inputs.tokenize(task.firsts, first_name)
    seconds = (ids[: task.max_second_tokens] for ids in inputs.tokenize(task.seconds, second_name))
    if traits.task == "embed":
        for param, side in ((first_name, firsts), (second_name, seconds)):
            for index, token_ids in enumerate(side):
                inputs.add(token_ids, param, index)
        finish = partial(_cosines, num_firsts)
    else:
        firsts = repeat(next(firsts), num_pairs) if num_firsts == 1 else firsts
        for index, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
            inputs.add_pair(first, second, second_name, index)
        finish = partial(_activate, task=task, traits=traits)
    warning = ""
    if cuts and inputs.truncated:
        warning = f"{len(inputs.truncated)} of the inputs had to be cut to {inputs.limit} tokens."
    return EncoderPlan(model.card, task, inputs.specs, finish, warning)


def _check_count(model: Model, count: int, param: str) -> None:
    if count == 0:
        raise bad_field(param, "is empty; give at least one text")
    if count > model.settings.max_prompts:
        message = f"{param} must have at most {model.settings.max_prompts} items, got {count}."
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


def _activate(rows: Vectors, task: EncoderTask, traits: EncoderTraits) -> Vectors:
    if traits.activation is None or not task.use_activation:
        return rows
    if traits.activation == "normalize":
        return _unit(rows)
    sigmoid: Vectors = np.exp(-np.logaddexp(0, -rows))  # in this form nothing overflows
    return sigmoid


def _cosines(num_firsts: int, rows: Vectors) -> Vectors:
    """Of the first `num_firsts` rows, one or half of them, with the others."""
    units = _unit(rows)
    cosines: Vectors = (units[:num_firsts] * units[num_firsts:]).sum(axis=1, keepdims=True)
    return cosines


def _unit(rows: Vectors) -> Vectors:
    units: Vectors = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return units
