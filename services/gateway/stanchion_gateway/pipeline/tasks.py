"""What can be asked of a model, in no protocol's terms."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from stanchion_gateway.dialects.layout import Constraint
from stanchion_gateway.dispatch.adapter_pins import AdapterPins
from stanchion_shared.wire.images import ImageLayout

Prompt = str | list[int]
Role = Literal["system", "developer", "user", "assistant", "tool"]
PoolingWork = Literal["embed", "classify", "pool"]

# Keeps an image's place in a message's text, however that is joined to others. No client sees one.
_MARK_PREFIX = f"<image-{secrets.token_hex(12)}:"
IMAGE_MARK = re.compile(rf"{_MARK_PREFIX}(\d+)>")


def image_mark(index: int) -> str:
    """Of one of a task's `images`."""
    return f"{_MARK_PREFIX}{index}>"


class Caller(NamedTuple):
    tenant: str = ""  # an opaque name for the API key; empty if the server has no keys
    is_background: bool = False  # its work gives way to others', and may wait without limit
    pins: AdapterPins | None = None  # of stored work


class FieldNames(NamedTuple):
    """What a protocol calls the fields that an error may blame. The others have a task's names."""

    prompt: str = "prompt"
    logprobs: str = "logprobs"
    stop: str = "stop"
    tool_name: str = "tools[{}].name"
    tool_schema: str = "tools[{}].parameters"
    of_tools: Mapping[int, tuple[str, str]] = {}  # those two, for each tool that has others

    def of_tool(self, index: int) -> tuple[str, str]:
        """The fields that hold a tool's name and its schema."""
        usual = self.tool_name.format(index), self.tool_schema.format(index)
        return self.of_tools.get(index, usual)


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(NamedTuple):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # None allows every tool
    allows_several: bool = True


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str | dict[str, Any]


class FileId(NamedTuple):
    id: str  # of an upload


class Image(NamedTuple):
    param: str  # the field that holds it
    source: str | bytes | FileId  # a URL, or the file itself
    kind: str = "image"  # as its protocol calls it
    is_needed: bool = True  # otherwise a note may take its place, where it cannot be shown


class LoadedImage(NamedTuple):
    digest: str
    data: bytes
    layout: ImageLayout


@dataclass(slots=True)
class Message:
    role: Role
    content: str = ""  # with a mark for each image, on a line of its own
    name: str | None = None
    reasoning: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's message answers


class Chat(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    # The prompt ends by opening the model's turn, after the last message, or inside that.
    ending: Literal["new_turn", "closed", "continued"] = "new_turn"
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    template_variables: Mapping[str, Any] = {}
    template_defaults: Mapping[str, Any] = {}  # a protocol's, which the server's own override
    may_join_turns: bool = False  # for the template's sake; otherwise it gets them as they are


@dataclass(frozen=True, kw_only=True)
class PromptTask:
    """Asks only for the tokens of one prompt."""

    model: str | None  # None names the only one
    prompt: Chat | list[Prompt]
    add_special_tokens: bool = False
    constraint: Constraint | None = None
    names: FieldNames = field(default_factory=FieldNames)
    ignored: Sequence[str] = ()  # a sentence on each thing of the request that was left out
    # A chat has their marks. Any other prompt is the only one, and has the model's placeholders.
    images: Sequence[Image] = ()
    loaded_images: Mapping[int, LoadedImage] = field(default_factory=dict)  # by index, if shown


@dataclass(frozen=True, kw_only=True)
class GenerationTask(PromptTask):
    """Asks for `n` answers to each prompt. The model's defaults fill in what it leaves out."""

    n: int = 1
    seed: int | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)  # fields of `Sampling`, if given
    logit_bias: dict[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    suffix: str = ""  # the answer is what belongs between each prompt and this

    max_tokens: int | None = None
    default_max_tokens: int | None = None  # if the model has none; otherwise the context
    min_tokens: int = 0
    thinking_token_budget: int = -1  # -1 is none
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # -1 keeps what fits
    drops_old_turns: bool = False  # of a chat that would not fit

    logprobs: int | None = None  # how many alternatives to report beside each token
    scores_prompt: bool = False  # so that the prompt's tokens get them too
    prompt_logprobs: int | None = None  # the same for the prompt, once for all of its choices
    include_reasoning: bool = True
    is_streamed: bool = False
    cache_salt: str = ""


@dataclass(frozen=True, kw_only=True)
class _EncoderOptions:
    model: str | None
    operation: str  # its name in traces
    truncate_prompt_tokens: int | None = None
    use_activation: bool = True
    # One of the model's prompts, or the client's own. In a pair either applies to the first text.
    prompt_name: str | None = None
    instruction: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    cache_salt: str = ""


@dataclass(frozen=True, kw_only=True)
class PoolingTask(_EncoderOptions):
    """Asks for a vector for each input."""

    work: PoolingWork
    inputs: list[Prompt]
    dimensions: int | None = None
    add_special_tokens: bool = True
    wants_probabilities: bool = False  # of a classifier's labels, in place of its own activation


@dataclass(frozen=True, kw_only=True)
class ScoreTask(_EncoderOptions):
    """Asks for a score for each second text, against its own first text or the only one."""

    firsts: list[str]
    seconds: list[str]
    names: tuple[str, str]  # of those two, in the protocol
    max_first_tokens: int | None = None
    max_second_tokens: int | None = None
    cuts_unasked: bool = False  # with a warning, where a long text would be refused


EncoderTask = PoolingTask | ScoreTask
