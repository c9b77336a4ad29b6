"""Turns a pooling task into sequences, and says how their vectors become its results.

This tokenizes, so call it off the event loop unless the task `is_quick`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.encoder_inputs import Inputs
from stanchion_gateway.pipeline.encoder_template import PAIR, TEXT, Template
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.tasks import Caller, EncoderTask, PoolingTask, ScoreTask
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.cards import Card, EncoderTraits, InputTemplate
from stanchion_shared.wire.sequences import SequenceSpec

Vectors = NDArray[np.float32]  # [sequences, width]

# Less than both is planned in about the time that a thread would take to be woken and to answer.
_QUICK_INPUTS = 4
_QUICK_LENGTH = 1024  # characters or tokens, in all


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


class Encoded(NamedTuple):
    plan: EncoderPlan
    rows: Vectors  # the workers', which the plan's `finish` turns into the task's results
    num_cached_tokens: int


def is_quick(model: Model, task: EncoderTask) -> bool:
    """A template is the model's own code, and may take any time."""
    if (traits := model.card.encoder) and traits.template:
        return False
    inputs = task.inputs if isinstance(task, PoolingTask) else [*task.firsts, *task.seconds]
    return len(inputs) <= _QUICK_INPUTS and sum(map(len, inputs)) <= _QUICK_LENGTH


def plan_encoding(model: Model, task: EncoderTask, caller: Caller) -> EncoderPlan:
    salt = model.cache_salt(caller.tenant, task.cache_salt)
    if isinstance(task, PoolingTask):
        return _plan_vectors(model, task, salt)
    return _plan_scores(model, task, salt)


def _plan_vectors(model: Model, task: PoolingTask, salt: str) -> EncoderPlan:
    traits = model.require_encoder(task.work)
    _check_dimensions(task.dimensions, traits, model.card.model)
    if task.wants_probabilities and not traits.labels:
        message = f"The worker of {model.card.model} does not tell its labels; upgrade it."
        raise bad_request(message, param="model", code="unsupported_task")
    items: list[Any] = task.inputs
    _check_count(model, len(items), "input")
    inputs = Inputs(model, traits, task.truncate_prompt_tokens, salt)
    if isinstance(items[0], str):
        form = _text_form(model, traits, task)
        _add_texts(inputs, form, items, "input", is_framed=task.add_special_tokens)
    elif task.prompt_name is not None or task.instruction:
        raise bad_field("input", "must be text if it is to have a prompt or an instruction")
    else:
        for index, token_ids in enumerate(items):
            inputs.add(token_ids, "input", index, is_framed=False)
    return EncoderPlan(
        model.card, task, inputs.specs, lambda v: _activate(v[:, : task.dimensions], task, traits)
    )


def _plan_scores(model: Model, task: ScoreTask, salt: str) -> EncoderPlan:
    traits, (first_name, second_name) = model.require_encoder("score"), task.names
    cuts = task.cuts_unasked and not task.truncate_prompt_tokens
    inputs = Inputs(model, traits, -1 if cuts else task.truncate_prompt_tokens, salt)
    num_firsts, num_pairs = len(task.firsts), len(task.seconds)
    _check_count(model, num_pairs, second_name)
    if num_firsts not in (1, num_pairs):
        rule = f"must be one text, or as many as {second_name} ({num_pairs})"
        raise bad_field(first_name, f"{rule}, got {num_firsts}")
    if most := task.max_first_tokens:  # before a prompt joins them
        task = replace(task, firsts=list(inputs.heads(task.firsts, first_name, most)))
    if traits.task == "embed":
        _add_texts(inputs, _text_form(model, traits, task), task.firsts, first_name)
        plain = _text_form(model, traits, replace(task, prompt_name=None, instruction=None))
        _add_texts(inputs, plain, task.seconds, second_name, task.max_second_tokens)
        finish = partial(_cosines, num_firsts)
    else:
        _add_pairs(inputs, _form(model, traits, task, traits.template, PAIR), task, traits)
        finish = partial(_activate, task=task, traits=traits)
    warning = ""
    if cuts and inputs.truncated:
        warning = f"{len(inputs.truncated)} of the inputs had to be cut to {inputs.limit} tokens."
    return EncoderPlan(model.card, task, inputs.specs, finish, warning)


def _text_form(model: Model, traits: EncoderTraits, task: EncoderTask) -> Template | str:
    if traits.task == "embed" or traits.template is None:
        return _form(model, traits, task, traits.template, TEXT)
    # A reranker's template and prompts are for pairs.
    return _form(model, structs.replace(traits, prompts={}, default_prompt=""), task, None, TEXT)


def _form(
    model: Model,
    traits: EncoderTraits,
    task: EncoderTask,
    settings: InputTemplate | None,
    roles: Sequence[str],
) -> Template | str:
    """The template that texts go through, or else the prompt that goes before them."""
    if task.prompt_name is None:
        prompt = task.instruction or traits.default_prompt
    elif task.instruction:
        raise bad_field("instruction", "and prompt_name both give a prompt; send only one")
    elif task.prompt_name in traits.prompts:
        prompt = traits.prompts[task.prompt_name]
    else:
        known = ", ".join(traits.prompts) or "none"
        raise bad_field("prompt_name", f"is not one of this model's prompts, which are: {known}")
    if settings is None:
        if task.instruction:
            raise bad_field(
                "instruction", "needs a template, and this input has none; put it in the text"
            )
        return prompt
    template = Template(model.codec, settings, roles, prompt, task.template_variables)
    template.check(must_heed_prompt=bool(task.instruction))
    return template


def _add_texts(
    inputs: Inputs,
    form: Template | str,
    texts: list[str],
    param: str,
    max_tokens: int | None = None,
    *,
    is_framed: bool = True,
) -> None:
    if isinstance(form, Template):
        form.adds_special_tokens &= is_framed
        for index, text in enumerate(inputs.heads(texts, param, max_tokens)):
            inputs.add_rendered(form, [text], param, index)
    else:
        for index, token_ids in enumerate(inputs.tokenize(texts, param, form)):
            inputs.add(token_ids[:max_tokens], param, index, is_framed=is_framed)


def _add_pairs(
    inputs: Inputs, form: Template | str, task: ScoreTask, traits: EncoderTraits
) -> None:
    (first_name, param), most = task.names, task.max_second_tokens
    # A cycle of one first text repeats it, and reads it once.
    if isinstance(form, Template) or traits.joins_pairs:
        add = inputs.add_joined if isinstance(form, str) else partial(inputs.add_rendered, form)
        queries = cycle(inputs.heads(task.firsts, first_name))
        for index, document in enumerate(inputs.heads(task.seconds, param, most)):
            add([next(queries), document], param, index)
    else:
        firsts = cycle(inputs.tokenize(task.firsts, first_name, form))
        for index, second in enumerate(inputs.tokenize(task.seconds, param)):
            inputs.add_pair(next(firsts), second[:most], param, index)


def _check_count(model: Model, count: int, param: str) -> None:
    if count == 0:
        raise bad_field(param, "is empty; give at least one text")
    if count > model.settings.max_prompts:
        message = f"{param} must have at most {model.settings.max_prompts} items, got {count}."
        raise bad_request(message, param=param, code="limit_exceeded")


def _check_dimensions(dimensions: int | None, traits: EncoderTraits, model: str) -> None:
    if dimensions is None or dimensions == traits.width:
        return
    if traits.task != "embed":
        raise bad_field("dimensions", "is only for an embedding; leave it out")
    if not traits.can_shorten:
        message = (
            f"{model} does not say that it was trained for shorter vectors, so dimensions must be "
            f"{traits.width}, got {dimensions}. If it was, start the server with --hf-overrides "
            """'{"is_matryoshka": true}'."""
        )
        raise bad_request(message, param="dimensions")
    if dimensions > traits.width:
        raise bad_field("dimensions", f"must be at most {traits.width}, got {dimensions}")


def _activate(rows: Vectors, task: EncoderTask, traits: EncoderTraits) -> Vectors:
    if not task.use_activation:
        return rows
    if isinstance(task, PoolingTask) and task.wants_probabilities:
        return _probabilities(rows, traits.problem_type)
    if traits.activation is None:
        return rows
    return _unit(rows) if traits.activation == "normalize" else _sigmoid(rows)


def _probabilities(logits: Vectors, problem_type: str) -> Vectors:
    """As transformers' pipeline for classifying text chooses."""
    if problem_type == "regression":
        return logits
    if problem_type == "multi_label_classification" or logits.shape[1] == 1:
        return _sigmoid(logits)
    odds: Vectors = np.exp(logits - logits.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    return odds


def _sigmoid(rows: Vectors) -> Vectors:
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
