"""Turns a task into the sequences that will answer it. Call it off the event loop."""

import hashlib
import secrets
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from stanchion_gateway.dialects.grammar import layout_grammar
from stanchion_gateway.dialects.layout import Layout
from stanchion_gateway.pipeline.constraint import as_grammar_reads, choice_warning, constrain
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt import fit_prompts
from stanchion_gateway.pipeline.tasks import Caller, Chat, Constraint, GenerationTask
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, bad_request
from stanchion_shared.wire.sequences import Sampling, SequenceSpec


@dataclass(frozen=True)
class Plan:
    """A task's sequences, and how to read what they yield."""

    model: Model
    task: GenerationTask
    caller: Caller
    specs: list[SequenceSpec]  # the `n` choices of the first prompt, then those of the next
    layout: Layout
    constraint: Constraint | None  # the task's, unless there will be no content
    warning: str

    def blame_grammar(self, problem: Problem) -> Problem:
        """The grammar service knows a field only as a label within a grammar, which it quotes."""
        if problem.status != 400 or problem.param is not None or self.specs[0].grammar is None:
            return problem
        tools = self.layout.calls.tools if self.layout.calls else ()
        quoted = (tool.param for tool in tools if tool.param in problem.message)
        whole = self.constraint.param if self.constraint else "tools"
        return replace(problem, param=next(quoted, whole))


def plan_generation(model: Model, task: GenerationTask, caller: Caller) -> Plan:
    model.require_generator()
    _check_limits(task, model.settings)
    most, codec = _max_tokens(model, task), model.codec
    prompts, layout = fit_prompts(model, task, most)
    layout, constraint = constrain(layout, task.constraint)
    grammar = layout_grammar(layout, constraint.param if constraint else "")

    codec.check_token_ids(task.stop_token_ids, "stop_token_ids")
    eos_token_ids = () if task.ignore_eos else codec.eos_token_ids
    salts = ["" if model.settings.share_prefix_cache else caller.tenant, task.cache_salt]
    common = SequenceSpec(
        prompt_ids=[],
        max_tokens=most,
        sampling=_sampling(model, task),
        stop_token_ids=tuple(dict.fromkeys([*eos_token_ids, *task.stop_token_ids])),
        grammar=grammar,
        answer_start=as_grammar_reads(layout, constraint) if grammar else "",
        has_free_text=grammar is not None and layout.has_free_text,
        call_trigger=layout.call_trigger,
        num_prompt_logprobs=task.logprobs if task.scores_prompt else None,
        cache_salt=hashlib.sha256(msgspec.json.encode(salts)).hexdigest()[:32]
        if any(salts)
        else "",
    )
    if task.min_tokens and len(common.stop_token_ids) >= codec.vocabulary.num_tokens:
        message = "min_tokens cannot be met: stop_token_ids holds every token."
        raise bad_request(message, param="min_tokens")

    specs = []
    for prompt_ids in prompts:
        max_tokens = min(most, model.card.max_sequence_tokens - len(prompt_ids))
        # Without a seed each prompt draws its own, or equal prompts would get equal answers.
        seed = secrets.randbits(63) if task.seed is None else task.seed
        first = replace(
            common,
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            min_tokens=min(task.min_tokens, max_tokens),
            sampling=replace(common.sampling, seed=seed),
        )
        specs += [replace(first, choice=i) for i in range(task.n)]
    warning = choice_warning(model, constraint, min(spec.max_tokens for spec in specs))
    return Plan(model, task, caller, specs, layout, constraint, warning)


def _check_limits(task: GenerationTask, settings: GatewaySettings) -> None:
    names, longest_stop = task.names, max(map(len, task.stop), default=0)
    num_sequences = task.n * (1 if isinstance(task.prompt, Chat) else len(task.prompt))
    for param, subject, amount, limit in (
        (names.logprobs, names.logprobs, task.logprobs or 0, settings.max_logprobs),
        ("n", "n", task.n, settings.max_n),
        (names.prompt, "The number of prompts times n", num_sequences, settings.max_prompts),
        (names.stop, "The number of stop strings", len(task.stop), settings.max_stop_strings),
        (names.stop, "The length of a stop string", longest_stop, settings.max_stop_length),
    ):
        if amount > limit:
            message = f"{subject} must be at most {limit}, got {amount}."
            raise bad_request(message, param=param, code="limit_exceeded")


def _max_tokens(model: Model, task: GenerationTask) -> int:
    if (asked := task.max_tokens) is None:
        fallback = task.default_max_tokens or model.card.context_length
        return max(int(model.card.generation_defaults.get("max_tokens", fallback)), task.min_tokens)
    if task.min_tokens > asked:
        message = f"min_tokens must be at most max_tokens, {asked}, got {task.min_tokens}."
        raise bad_request(message, param="min_tokens")
    return asked


def _sampling(model: Model, task: GenerationTask) -> Sampling:
    """All but the seed."""

    def choose(name: str, given: float | None, neutral: float) -> float:
        return model.card.generation_defaults.get(name, neutral) if given is None else given

    model.codec.check_token_ids(list(task.logit_bias), "logit_bias")
    top_k, top_p = int(choose("top_k", task.top_k, 0)), choose("top_p", task.top_p, 1.0)
    if top_p == 0:  # OpenAI takes this to mean the likeliest token alone
        top_k, top_p = 1, 1.0
    return Sampling(
        temperature=choose("temperature", task.temperature, 1.0),
        top_p=top_p,
        top_k=top_k if 0 < top_k < model.codec.vocabulary.num_tokens else 0,
        min_p=choose("min_p", task.min_p, 0.0),
        presence_penalty=task.presence_penalty,
        frequency_penalty=task.frequency_penalty,
        repetition_penalty=choose("repetition_penalty", task.repetition_penalty, 1.0),
        logit_bias=task.logit_bias,
        num_top_logprobs=task.logprobs,
    )
