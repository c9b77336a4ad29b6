"""The shapes of requests. What depends on the model or on a setting is checked in planning."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)

from stanchion_gateway.json_input import unsupported_field
from stanchion_shared.errors import bad_request


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


_NUMERIC = BeforeValidator(_refuse_boolean)
FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items makes as many errors
Count = Annotated[int, Field(ge=0), _NUMERIC]
PositiveCount = Annotated[int, Field(ge=1), _NUMERIC]
Penalty = Annotated[float, Field(ge=-2, le=2), _NUMERIC]
Bias = Annotated[float, Field(ge=-100, le=100), _NUMERIC]
Temperature = Annotated[float, Field(ge=0, le=2), _NUMERIC]
TopP = Annotated[float, Field(ge=0, le=1), _NUMERIC]
TokenIds = Annotated[list[StrictInt], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]
Schema = dict[str, Any] | bool
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]

_UNLIMITED: tuple[object, ...] = (-1, [])  # how other servers' clients ask for no limit
TOKEN_LIMITS = ("max_new_tokens", "max_gen_len", "n_predict", "num_predict")


class Unsupported(NamedTuple):
    """A field that would change the answer and is not implemented."""

    advice: str
    harmless: tuple[object, ...] = ()  # besides false and empty values...
    counts_when_empty: bool = False  # ...unless even those ask for something


class Shape(BaseModel):
    """Null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[dict[str, Unsupported]] = {}
    synonyms: ClassVar[dict[str, str]] = {}  # other servers' names for our fields

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, field in cls.unsupported.items():
            is_used = given.get(name) is not None if field.counts_when_empty else given.get(name)
            if is_used and given[name] not in field.harmless:
                raise unsupported_field(name, field.advice)
        present = {name: value for name, value in given.items() if value is not None}
        for name, ours in cls.synonyms.items():
            value = present.pop(name, [])
            if value not in _UNLIMITED and present.setdefault(ours, value) != value:
                message = f"{name} and {ours} mean the same but differ; send only {ours}."
                raise bad_request(message, param=name)
        return present


class NamedSchema(Shape):
    name: str = "answer"
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Shape):
    model_config = ConfigDict(extra="allow")  # a structural tag is passed on whole

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(default=None, alias="schema")  # as llama.cpp's clients send it


# vLLM's, and true of every answer here.
_HARMLESS_OPTIONS = {"disable_any_whitespace", "disable_fallback"}


class StructuredOutputs(Shape):
    json_: Schema | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    whitespace_pattern: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelling(cls, given: object) -> object:
        """Ignoring an unknown field here would answer a constrained request without constraint."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        if not isinstance(given, dict):
            return given
        used = {name for name, value in given.items() if value}
        if used - _HARMLESS_OPTIONS and all(given.get(name) is None for name in known):
            raise ValueError(
                "must have json, json_object, regex, choice, grammar or structural_tag"
            )
        return given


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Shape):
    unsupported: ClassVar[dict[str, Unsupported]] = {
        "extra_body": Unsupported(
            "put its fields at the top of the body, as the openai client does"
        )
    }

    model: str | None = Field(None, description="May be left out if one model is served.")


class ConstraintFields(Shape):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older fields.
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    # llama.cpp's and SGLang's.
    json_schema: Schema | str | None = None
    regex: str = ""
    grammar: str = ""
    ebnf: str = ""


class GenerationRequest(ConstraintFields, ModelRequest):
    """What chat and plain completions have in common."""

    synonyms: ClassVar[dict[str, str]] = {
        **dict.fromkeys((*TOKEN_LIMITS, "max_output_tokens"), "max_tokens"),
        "min_new_tokens": "min_tokens",
        "stop_sequences": "stop",
    }
    unsupported: ClassVar[dict[str, Unsupported]] = ModelRequest.unsupported | {
        **dict.fromkeys(
            ("generation_config", "options", "parameters", "sampling_params"),
            Unsupported("put its fields at the top of the body, under the names in /docs"),
        ),
        **dict.fromkeys(
            ("format", "guided_decoding", "guided_json_object", "response_schema", "schema"),
            Unsupported("use response_format or structured_outputs"),
        ),
        **dict.fromkeys(
            ("instructions", "system", "system_prompt"),
            Unsupported('send a message with the role "system" to /v1/chat/completions'),
        ),
        **dict.fromkeys(("choice", "choices"), Unsupported("use structured_outputs.choice")),
        **dict.fromkeys(("stop_regex", "stop_words"), Unsupported("use stop")),
        "allowed_token_ids": Unsupported("use structured_outputs.choice or logit_bias"),
        "bad_words": Unsupported("use logit_bias"),
        "best_of": Unsupported("ask for n choices with logprobs and pick one", (1,)),
        "guided_whitespace_pattern": Unsupported("whitespace in JSON is always bounded"),
        "include_reasoning": Unsupported(
            "ignore reasoning_content", (True,), counts_when_empty=True
        ),
        "logits_processors": Unsupported("use logit_bias or structured_outputs"),
        "logprob_token_ids": Unsupported(
            "ask for the likeliest tokens with logprobs, or score a text with echo"
        ),
        "lora_request": Unsupported("merge the LoRA adapter into the model and serve that"),
        "max_length": Unsupported("use max_tokens, which does not count the prompt"),
        "prompt_embeds": Unsupported("send text or token ids"),
        "text": Unsupported("use response_format, or send this request to /v1/responses"),
        "thinking_token_budget": Unsupported("use max_tokens", counts_when_empty=True),
        "use_beam_search": Unsupported("sample n choices instead"),
    }

    n: PositiveCount = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), _NUMERIC] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_k: Annotated[int, Field(ge=-1), _NUMERIC] | None = None
    min_p: Annotated[float, Field(ge=0, le=1), _NUMERIC] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), _NUMERIC] | None = None
    logit_bias: Annotated[dict[str, Bias], FAIL_FAST] = {}

    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: str | Texts = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: PositiveCount | Literal[-1] | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = Field(None, description="Refused; use echo with logprobs.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = ""

    @field_validator("prompt_logprobs")
    @classmethod
    def _refuse_prompt_logprobs(cls, _: int | None) -> None:
        # Not among `unsupported`, since 0 asks for something here.
        raise unsupported_field("prompt_logprobs", "use echo with logprobs on /v1/completions")


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[dict[str, Unsupported]] = GenerationRequest.unsupported | {
        "suffix": Unsupported("write the model's fill-in-the-middle tokens into the prompt"),
        "tools": Unsupported("use /v1/chat/completions"),
    }

    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], FAIL_FAST]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: Count | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _read_switch(cls, value: object) -> object:
        """Clients written for chat send a boolean."""
        return (0 if value else None) if isinstance(value, bool) else value


class ContentPart(Shape):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


# Text is tried first and alone, since trying it as a part takes a hundred times as long.
Part = Annotated[str | ContentPart, Field(union_mode="left_to_right")]
Content = str | Annotated[list[Part], FAIL_FAST]
Role = Literal["system", "developer", "user", "assistant", "tool"]


class FunctionCall(Shape):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Shape):
    unsupported: ClassVar[dict[str, Unsupported]] = {"function_call": Unsupported("use tool_calls")}

    role: Role
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = []
    tool_call_id: str | None = None


class Function(Shape):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Shape):
    name: str


class NamedTool(Shape):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Shape):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], FAIL_FAST]


class ToolSubset(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(ConstraintFields):
    """The fields that decide a chat's prompt."""

    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST]
    tools: Annotated[list[Tool], FAIL_FAST] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[list[dict[str, Any]], FAIL_FAST] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class ChatRequest(GenerationRequest, Conversation):
    unsupported: ClassVar[dict[str, Unsupported]] = GenerationRequest.unsupported | {
        "audio": Unsupported("only text is generated"),
        "chat_template": Unsupported("start the worker with --chat-template"),
        "echo": Unsupported("use /v1/completions"),
        "function_call": Unsupported("use tool_choice", ("none", "auto")),
        "functions": Unsupported("use tools"),
        "mm_processor_kwargs": Unsupported("image, audio and video input are not served"),
        "modalities": Unsupported("only text is generated", (["text"],)),
        "verbosity": Unsupported("ask for it in the prompt", ("medium",)),
        "web_search_options": Unsupported(
            "offer a search function in tools", counts_when_empty=True
        ),
    }

    max_tokens: PositiveCount | None = None
    max_completion_tokens: PositiveCount | None = None
    logprobs: bool = False
    top_logprobs: Count | None = None


class TokenizeTextRequest(ModelRequest):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ModelRequest, Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds
