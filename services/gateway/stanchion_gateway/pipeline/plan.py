"""Turns a task into the sequences that will answer it. Call it off the event loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stanchion_gateway.dialects.grammar import layout_grammar
from stanchion_gateway.dialects.layout import Layout
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.constraint import as_grammar_reads, choice_warning, constrain
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.prompt import fit_prompts, require_fill_in
from stanchion_gateway.pipeline.tasks import Caller, Chat, GenerationTask
from stanchion_gateway.pipeline.token_limits import allowed_token_ids, bad_word_ids, thinking_budget
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import Problem, bad_request
from stanchion_shared.wire.hashing import with_images
from stanchion_shared.wire.sequences import Sampling, SequenceSpec

# What a model may have defaults for.
NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_MAX_PROMPT_LOGPROBS = 2**22  # in one reply, at some 60 bytes each


@dataclass(frozen=True)
class Plan:
    """A task's sequences, and how to read what they yield."""

    model: Model
    task: GenerationTask
    caller: Caller
    specs: list[SequenceSpec]  # the `n` choices of the first prompt, then those of the next
    layout: Layout
    warning: str
    ignored: tuple[str, ...]  # as in a task, with what the prompt had to leave out

    @property
    def num_prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return sum(len(spec.prompt_ids) for spec in self.specs[:: self.task.n])

    @property
    def media(self) -> Mapping[str, bytes]:
        """By digest, the files that a worker may ask for."""
        return {image.digest: image.data for image in self.task.loaded_images.values()}

    def blame_grammar(self, problem: Problem) -> Problem:
        """The grammar service knows a field only as a label within a grammar, which it quotes."""
        if problem.status != 400 or problem.param is not None or self.specs[0].grammar is None:
            return problem
        tools = self.layout.calls.tools if self.layout.calls else ()
        quoted = (tool.param for tool in tools if tool.param in problem.message)
        whole = self.layout.content.param if self.layout.content else "tools"
        return replace(problem, param=next(quoted, whole))


def plan_generation(model: Model, task: GenerationTask, caller: Caller) -> Plan:
    model.require_generator()
    _check_limits(task, model.settings)
    most, codec = _max_tokens(model, task), model.codec
    most = min(most, model.card.max_output_tokens or most)
    prompts, layout, next_turn_start, ignored, images = fit_prompts(model, task, most)
    layout = constrain(layout, task.constraint)
    grammar = layout_grammar(layout)

    codec.check_token_ids(task.stop_token_ids, "stop_token_ids")
    _check_prompt_logprobs(task, prompts)
    own_ends = codec.eos_token_ids + (require_fill_in(model).stop_token_ids if task.suffix else ())
    eos_token_ids = () if task.ignore_eos else own_ends
    common = SequenceSpec(
        prompt_ids=[],
        max_tokens=most,
        sampling=_sampling(model, task),
        stop_token_ids=tuple(dict.fromkeys([*eos_token_ids, *task.stop_token_ids])),
        grammar=grammar,
        answer_start=as_grammar_reads(layout) if grammar else "",
        has_free_text=grammar is not None and layout.has_free_text,
        call_trigger=layout.call_trigger,
        num_prompt_logprobs=task.logprobs if task.scores_prompt else None,
        cache_salt=model.cache_salt(caller.tenant, task.cache_salt),
        next_turn_start=next_turn_start,
        allowed_token_ids=allowed_token_ids(codec, task),
        bad_words=bad_word_ids(codec, task),
        adapter=model.adapter,
        images=images,
    )
    if task.min_tokens and len(common.stop_token_ids) >= codec.vocabulary.num_tokens:
        raise bad_field("min_tokens", "cannot be met: stop_token_ids holds every token")

    specs = []
    for prompt_ids in prompts:
        max_tokens = min(most, model.card.max_sequence_tokens - len(prompt_ids))
        # Without a seed each prompt draws its own, or equal prompts would get equal answers.
        if (seed := task.seed) is None:
            seed = model.seeds.draw(caller.tenant, with_images(prompt_ids, images))
        first = replace(
            common,
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            min_tokens=min(task.min_tokens, max_tokens),
            sampling=replace(common.sampling, seed=seed),
            thinking_budget=thinking_budget(model, task, layout, prompt_ids),
        )
        specs += [_scoring(first, task), *(replace(first, choice=i) for i in range(1, task.n))]
    warning = choice_warning(model, layout.content, min(spec.max_tokens for spec in specs))
    return Plan(model, task, caller, specs, layout, warning, (*ignored, *task.ignored))


def _check_limits(task: GenerationTask, settings: GatewaySettings) -> None:
    names, longest_stop = task.names, max(map(len, task.stop), default=0)
    num_sequences = task.n * (1 if isinstance(task.prompt, Chat) else len(task.prompt))
    for param, subject, amount, limit in (
        (names.logprobs, names.logprobs, task.logprobs or 0, settings.max_logprobs),
        ("prompt_logprobs", "prompt_logprobs", task.prompt_logprobs or 0, settings.max_logprobs),
        ("n", "n", task.n, settings.max_n),
        (names.prompt, "The number of prompts times n", num_sequences, settings.max_prompts),
        (names.stop, "The number of stop strings", len(task.stop), settings.max_stop_strings),
        (names.stop, "The length of a stop string", longest_stop, settings.max_stop_length),
    ):
        if amount > limit:
            message = f"{subject} must be at most {limit}, got {amount}."
            raise bad_request(message, param=param, code="limit_exceeded")


def _check_prompt_logprobs(task: GenerationTask, prompts: list[list[int]]) -> None:
    if task.prompt_logprobs is None:
        return
    num_copies = 1 if isinstance(task.prompt, Chat) else task.n
    amount = sum(map(len, prompts)) * (task.prompt_logprobs + 1) * num_copies
    if amount > _MAX_PROMPT_LOGPROBS:
        complaint = (
            f"would put up to {amount} logprobs in the reply, and {_MAX_PROMPT_LOGPROBS} is the "
            "most; lower it, or send fewer prompts at a time"
        )
        raise bad_field("prompt_logprobs", complaint, code="limit_exceeded")


def _scoring(first: SequenceSpec, task: GenerationTask) -> SequenceSpec:
    """Only the first choice scores the prompt, so that the others can take it from the cache."""
    if task.prompt_logprobs is None:
        return first
    num_top = max(task.prompt_logprobs, first.num_prompt_logprobs or 0)
    return replace(first, num_prompt_logprobs=num_top)


def _max_tokens(model: Model, task: GenerationTask) -> int:
    if (asked := task.max_tokens) is None:
        fallback = task.default_max_tokens or model.card.context_length
        return max(int(model.card.generation_defaults.get("max_tokens", fallback)), task.min_tokens)
    if task.min_tokens > asked:
        raise bad_field("min_tokens", f"must be at most max_tokens, {asked}, got {task.min_tokens}")
    return asked


def _sampling(model: Model, task: GenerationTask) -> Sampling:
    """All but the seed."""
    model.codec.check_token_ids(list(task.logit_bias), "logit_bias")
    defaults = model.card.generation_defaults
    given: dict[str, Any] = {
        name: defaults.get(name, value) for name, value in NEUTRAL_SAMPLING.items()
    }
    given.update(task.sampling, logit_bias=task.logit_bias, num_top_logprobs=task.logprobs)
    if given["top_p"] == 0:  # OpenAI takes this to mean the likeliest token alone
        given.update(top_k=1, top_p=1.0)
    top_k = int(given.pop("top_k"))
    return Sampling(**given, top_k=top_k if 0 < top_k < model.codec.vocabulary.num_tokens else 0)
