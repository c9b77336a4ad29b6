"""Turns a validated request into the sequences that will answer it.

This renders and tokenizes, so call it off the event loop.
"""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from stanchion_gateway.dialects.dialect import choose_format
from stanchion_gateway.dialects.grammar import layout_grammar
from stanchion_gateway.dialects.layout import THINKING_END, THINKING_START, Layout
from stanchion_gateway.dispatch.fleet import ServedModel
from stanchion_gateway.pipeline.abilities import require_generator
from stanchion_gateway.pipeline.chat_prompt import choose_template, plain_messages, render_prompt
from stanchion_gateway.pipeline.layout_choice import as_grammar_reads, split_thinking
from stanchion_gateway.pipeline.prompt_limits import PromptLimits
from stanchion_gateway.pipeline.sampling import read_sampling
from stanchion_gateway.pipeline.tool_choice import read_calls
from stanchion_gateway.pipeline.tool_prompt import ToolSupport, add_tools, probe_template
from stanchion_gateway.protocols.openai.constraints import Constraint, read_constraint
from stanchion_gateway.protocols.openai.options import (
    ChatRequest,
    CompletionRequest,
    Conversation,
    GenerationRequest,
)
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codec
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import SequenceSpec

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for plain completions only

_OPEN_ENDED = ("regex", "ebnf", "structural_tag")


@dataclass(frozen=True)
class Job:
    """A request's sequences, and how to read what they yield."""

    model: ServedModel
    codec: Codec
    request: GenerationRequest
    tenant: str
    specs: list[SequenceSpec]  # the `n` choices of the first prompt, then those of the next
    layout: Layout
    constraint: Constraint | None  # on the content, as `layout.content`
    stop_strings: list[str]
    warnings: list[str]

    @property
    def starts_new_text(self) -> bool:
        """Whether the answer is free text that does not go on from the prompt's."""
        request = self.request
        is_new_turn = isinstance(request, ChatRequest) and not request.continue_final_message
        return is_new_turn and self.layout.has_free_text


@dataclass(frozen=True)
class Planner:
    settings: GatewaySettings
    model: ServedModel
    codec: Codec
    tenant: str = ""

    def chat(self, request: ChatRequest) -> Job:
        require_generator(self.model.card)
        if request.top_logprobs and not request.logprobs:
            message = "top_logprobs needs logprobs; set logprobs to true."
            raise bad_request(message, param="top_logprobs")
        num_top = (request.top_logprobs or 0) if request.logprobs else None
        _check_limit("top_logprobs", num_top or 0, self.settings.max_logprobs)
        self._check_limits(request, num_prompts=1)
        limits = self._limits("messages", request.truncate_prompt_tokens)
        prompt_ids, layout = self.encode_chat(request, limits)
        prompt_ids = limits.fit(prompt_ids, self._max_tokens(request))
        return self._job(request, [prompt_ids], layout, num_top)

    def completion(self, request: CompletionRequest) -> Job:
        require_generator(self.model.card)
        _check_limit("logprobs", request.logprobs or 0, self.settings.max_logprobs)
        prompts = split_prompts(request)
        self._check_limits(request, num_prompts=len(prompts))
        limits, encoded = self._limits("prompt", request.truncate_prompt_tokens), []
        for prompt in prompts:
            if not prompt:
                raise bad_request("prompt is empty; give at least one token.", param="prompt")
            if isinstance(prompt, str):
                prompt = self.codec.tokenizer.encode(
                    limits.readable(prompt), add_special_tokens=request.add_special_tokens
                )
            # At once, so that one overlong prompt spares the tokenizing of the rest.
            encoded.append(limits.fit(prompt, self._max_tokens(request)))
            self.codec.check_token_ids(prompt, "prompt")
        return self._job(request, encoded, Layout(), request.logprobs)

    def encode_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        text = self._limits("prompt").readable(text)
        return self.codec.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def encode_chat(
        self, conversation: Conversation, limits: PromptLimits | None = None
    ) -> tuple[list[int], Layout]:
        """A chat's prompt, and what may follow it besides content."""
        limits = limits or self._limits("messages")
        parser, max_depth = self.settings.tool_call_parser, self.settings.max_json_depth
        template = choose_template(self.codec, has_tools=bool(conversation.tools))
        tool_format = choose_format(parser, template.source)
        calls = read_calls(conversation, tool_format, self.settings)
        if calls is None:
            template = choose_template(self.codec, has_tools=False)
        may_answer = calls is not None and not calls.is_required
        constraint = read_constraint(conversation, max_depth=max_depth) if may_answer else None
        messages = plain_messages(conversation)
        offered = [
            {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
            for tool in (conversation.tools if calls else [])
        ]
        limits.refuse_hopeless(_num_characters(messages, offered), len(messages))
        messages, tools = add_tools(
            messages,
            offered,
            tool_format,
            ToolSupport() if parser == "generic" else probe_template(template),
            json_format=constraint.grammar if constraint and constraint.is_json else None,
            max_depth=max_depth,
        )
        text = render_prompt(self.codec, template, conversation, messages, tools)
        prompt_ids = self.codec.tokenizer.encode_aliased(
            limits.readable(text), add_special_tokens=conversation.add_special_tokens
        )
        self.codec.check_token_ids(prompt_ids, "messages")
        final = messages[-1]["content"] if conversation.continue_final_message else None
        return prompt_ids, replace(self._opening(template.source, text, final), calls=calls)

    def _opening(self, source: str, prompt: str, continued: str | None) -> Layout:
        """Where in its answer the model stands at the end of the prompt."""
        parser = self.settings.reasoning_parser
        can_think = parser != "none" and (parser != "auto" or THINKING_END in source)
        if can_think and prompt.rstrip().endswith(THINKING_START):
            return Layout("open")
        if continued is None:
            has_thought = prompt.rstrip().endswith(THINKING_END)
            return Layout("optional" if can_think and not has_thought else "none")
        if not prompt[-1:].isspace():
            continued = continued.rstrip()  # as the template has
        is_thinking, start = split_thinking(continued) if can_think else (False, continued)
        return Layout("open" if is_thinking else "none", answer_start=start)

    def _job(
        self,
        request: ChatRequest | CompletionRequest,
        prompts: list[list[int]],
        layout: Layout,
        num_top_logprobs: int | None,
    ) -> Job:
        card = self.model.card
        constraint = read_constraint(request, max_depth=self.settings.max_json_depth)
        if layout.calls and layout.calls.is_required:
            constraint = None  # there will be no content
        elif layout.calls and constraint and not constraint.is_json:
            # Such a grammar might admit a call's trigger, and then the call would be unconstrained.
            message = (
                f"{constraint.param} cannot be combined with tools that the model may choose; "
                'use a JSON schema, or set tool_choice to "none".'
            )
            raise bad_request(message, param=constraint.param)
        layout = replace(layout, content=constraint.grammar if constraint else None)
        if layout.thinking == "optional" and constraint and constraint.grammar.kind in _OPEN_ENDED:
            # It might read `<think>` as its own text, which the parser would then take away.
            layout = replace(layout, thinking="none")
        self.codec.check_token_ids(request.stop_token_ids, "stop_token_ids")
        eos_token_ids = () if request.ignore_eos else self.codec.eos_token_ids
        sampling = read_sampling(request, card.generation_defaults, self.codec, num_top_logprobs)
        grammar = layout_grammar(layout, constraint.param if constraint else "")
        is_json = constraint is not None and constraint.is_json
        is_echoed = isinstance(request, CompletionRequest) and request.echo
        common = SequenceSpec(
            prompt_ids=[],
            max_tokens=self._max_tokens(request),
            stop_token_ids=tuple(dict.fromkeys([*eos_token_ids, *request.stop_token_ids])),
            grammar=grammar,
            answer_start=as_grammar_reads(layout, is_json=is_json) if grammar else "",
            has_free_text=grammar is not None and layout.has_free_text,
            call_trigger=layout.call_trigger,
            num_prompt_logprobs=num_top_logprobs if is_echoed else None,
            cache_salt=self._cache_salt(request),
        )
        if request.min_tokens and len(common.stop_token_ids) >= self.codec.vocabulary.num_tokens:
            message = "min_tokens cannot be met: stop_token_ids holds every token."
            raise bad_request(message, param="min_tokens")

        specs = []
        for prompt_ids in prompts:
            max_tokens = min(common.max_tokens, card.max_sequence_tokens - len(prompt_ids))
            # Without a seed each prompt draws its own, or equal prompts would get equal answers.
            seed = secrets.randbits(63) if request.seed is None else request.seed
            first = msgspec.structs.replace(
                common,
                prompt_ids=prompt_ids,
                max_tokens=max_tokens,
                min_tokens=min(request.min_tokens, max_tokens),
                sampling=msgspec.structs.replace(sampling, seed=seed),
            )
            specs += [msgspec.structs.replace(first, choice=i) for i in range(request.n)]

        return Job(
            self.model,
            self.codec,
            request,
            self.tenant,
            specs,
            layout,
            constraint,
            # A stop string may cut free text only. A constrained answer ends with its grammar.
            stop_strings=list(filter(None, _stop_strings(request))) if layout.has_free_text else [],
            warnings=self._warnings(constraint, min(spec.max_tokens for spec in specs)),
        )

    def _max_tokens(self, request: ChatRequest | CompletionRequest) -> int:
        for asked in (request.max_completion_tokens, request.max_tokens):
            if asked is None:
                continue
            if request.min_tokens > asked:
                message = (
                    f"min_tokens must be at most max_tokens, {asked}, got {request.min_tokens}."
                )
                raise bad_request(message, param="min_tokens")
            return asked
        card = self.model.card
        is_chat = isinstance(request, ChatRequest)
        fallback = card.context_length if is_chat else _DEFAULT_COMPLETION_TOKENS
        return max(int(card.generation_defaults.get("max_tokens", fallback)), request.min_tokens)

    def _limits(self, param: str, truncate_to: int | None = None) -> PromptLimits:
        return PromptLimits(self.model.card, self.codec, param, truncate_to)

    def _check_limits(self, request: GenerationRequest, *, num_prompts: int) -> None:
        settings, stops = self.settings, _stop_strings(request)
        _check_limit("n", request.n, settings.max_n)
        _check_limit(
            "prompt", num_prompts * request.n, settings.max_prompts, "The number of prompts times n"
        )
        _check_limit("stop", len(stops), settings.max_stop_strings, "The number of stop strings")
        longest = max(map(len, stops), default=0)
        _check_limit("stop", longest, settings.max_stop_length, "The length of a stop string")

    def _cache_salt(self, request: GenerationRequest) -> str:
        parts = ["" if self.settings.share_prefix_cache else self.tenant, request.cache_salt]
        return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32] if any(parts) else ""

    def _warnings(self, constraint: Constraint | None, max_tokens: int) -> list[str]:
        if constraint is None or constraint.grammar.kind != "choice":
            return []
        for index, choice in enumerate(msgspec.json.decode(constraint.grammar.source)):
            if len(choice.encode()) <= max_tokens:
                continue
            choice = self._limits(constraint.param).readable(choice)
            needed = len(self.codec.tokenizer.encode(choice, add_special_tokens=False))
            if needed > max_tokens:
                return [
                    f"{constraint.param}[{index}] takes {needed} tokens but max_tokens allows "
                    f"{max_tokens}, so the answer may be cut short; raise max_tokens."
                ]
        return []


def split_prompts(request: CompletionRequest) -> list[str | list[int]]:
    prompt = request.prompt
    is_one = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if is_one else prompt)


def _num_characters(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> int:
    """Of the parts of a chat that every template writes out."""
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    num_in_content = sum(len(message["content"]) for message in messages)
    return num_in_content + len(msgspec.json.encode([calls, tools]))


def _stop_strings(request: GenerationRequest) -> list[str]:
    return [request.stop] if isinstance(request.stop, str) else request.stop


def _check_limit(param: str, amount: int, limit: int, subject: str = "") -> None:
    if amount > limit:
        message = f"{subject or param} must be at most {limit}, got {amount}."
        raise bad_request(message, param=param, code="limit_exceeded")
