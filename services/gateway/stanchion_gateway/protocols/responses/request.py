"""A request to /v1/responses, and the chat request that it amounts to."""

import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import ConfigDict, Field

from stanchion_gateway.json_input import missing_field, validate
from stanchion_gateway.pipeline.chat_prompt import content_text
from stanchion_gateway.protocols.openai.options import (
    FAIL_FAST,
    TOKEN_LIMITS,
    ChatRequest,
    Content,
    Count,
    Function,
    FunctionName,
    ModelRequest,
    PositiveCount,
    Role,
    Schema,
    Shape,
    Temperature,
    Texts,
    TopP,
    Unsupported,
)
from stanchion_shared.errors import Problem, bad_request

_STATELESS = "responses are not stored, so send the whole conversation in input"
_CHAT_NAMES = {"messages": "input", "response_format": "text.format"}


class InputItem(Shape):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Role | None = None
    content: Content | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: Content = ""


class _FunctionType(Shape):
    type: Literal["function"] = "function"


# The type comes first among the fields, so that a hosted tool is refused for that.
class FunctionTool(Function, _FunctionType):
    pass


class ChosenFunction(FunctionName, _FunctionType):
    pass


class ChosenSubset(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenFunction], FAIL_FAST]


class TextFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    schema_: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Shape):
    format: TextFormat = TextFormat()
    verbosity: str | None = None


class ReasoningOptions(Shape):
    effort: str | None = None


class ResponsesRequest(ModelRequest):
    """A chat's other fields, such as `seed` and `top_k`, work here too."""

    model_config = ConfigDict(extra="allow")
    synonyms: ClassVar[dict[str, str]] = dict.fromkeys(
        (*TOKEN_LIMITS, "max_completion_tokens", "max_tokens"), "max_output_tokens"
    )
    unsupported: ClassVar[dict[str, Unsupported]] = ModelRequest.unsupported | {
        **dict.fromkeys(("system", "system_prompt"), Unsupported("use instructions")),
        "background": Unsupported("wait for the response, or stream it"),
        "context_management": Unsupported("shorten the input instead"),
        "conversation": Unsupported(_STATELESS),
        "messages": Unsupported("use input"),
        "n": Unsupported("use /v1/chat/completions", (1,)),
        "previous_response_id": Unsupported(_STATELESS),
        "prompt": Unsupported("prompts are not stored, so send the text in input"),
    }

    input: str | Annotated[list[InputItem], Field(min_length=1), FAIL_FAST]
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    top_logprobs: Count | None = None
    include: Texts = Field(default_factory=list)
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Annotated[list[FunctionTool], FAIL_FAST] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenFunction | ChosenSubset = "auto"
    parallel_tool_calls: bool = True
    metadata: Annotated[dict[str, str], FAIL_FAST] = Field(default_factory=dict)
    stream: bool = False


def as_chat(request: ResponsesRequest) -> ChatRequest:
    wants_logprobs = "message.output_text.logprobs" in request.include
    shared = {"temperature", "top_p", "top_logprobs", "parallel_tool_calls", "stream"}
    fields = {
        **request.model_dump(include=shared),
        "messages": _messages(request),
        "max_completion_tokens": request.max_output_tokens,
        "logprobs": wants_logprobs or bool(request.top_logprobs) or None,
        "response_format": _response_format(request.text.format),
        "verbosity": request.text.verbosity,
        "reasoning_effort": request.reasoning.effort,
        "tools": [{"function": tool.model_dump(exclude_unset=True)} for tool in request.tools],
        "tool_choice": _tool_choice(request.tool_choice),
    }
    given = {name: value for name, value in fields.items() if value is not None}
    extra = request.model_extra or {}
    for name, ours in (
        ("response_format", "text.format"),
        ("reasoning_effort", "reasoning.effort"),
    ):
        if name in extra and name in given:
            raise bad_request(f"{ours} and {name} mean the same; send only {ours}.", param=ours)
    return validate(ChatRequest, extra | given)


def rename_fields(problem: Problem) -> Problem:
    """Restates a chat's problem in the fields that the client sent."""
    if problem.param is None:
        return problem
    param = re.sub(r"^(tools\[\d+\])\.function", r"\1", problem.param)
    param = _CHAT_NAMES.get(param, param)
    message = re.sub(rf"^{re.escape(problem.param)}", param, problem.message)
    return msgspec.structs.replace(problem, param=param, message=message)


def _messages(request: ResponsesRequest) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    if isinstance(request.input, str):
        return [*messages, {"role": "user", "content": request.input}]

    def assistant_turn(*taken: str) -> dict[str, Any]:
        """Thinking, text and calls are separate items here, but one message in a chat."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & taken:
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(request.input):
        param = f"input[{index}]"
        text = content_text(item.content or "", f"{param}.content")
        if item.type == "function_call_output":
            output = content_text(item.output, f"{param}.output")
            messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
        elif item.type == "function_call":
            function = {"name": _required(item.name, f"{param}.name"), "arguments": item.arguments}
            call = {"id": item.call_id, "function": function}
            assistant_turn().setdefault("tool_calls", []).append(call)
        elif item.type == "reasoning":
            assistant_turn("reasoning", "content", "tool_calls")["reasoning"] = text
        elif _required(item.role, f"{param}.role") == "assistant":
            assistant_turn("content", "tool_calls")["content"] = text
        else:
            _required(item.content, f"{param}.content")
            messages.append({"role": item.role, "content": text})
    return messages


def _response_format(form: TextFormat) -> dict[str, Any] | None:
    if form.type != "json_schema" and form.schema_ is None:
        return None if form.type == "text" else {"type": form.type}
    schema = _required(form.schema_, "text.format.schema")
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def _tool_choice(choice: str | ChosenFunction | ChosenSubset) -> object:
    if isinstance(choice, ChosenFunction):
        return {"function": {"name": choice.name}}
    if isinstance(choice, ChosenSubset):
        subset = {"mode": choice.mode, "tools": [_tool_choice(tool) for tool in choice.tools]}
        return {"type": "allowed_tools", "allowed_tools": subset}
    return choice


def _required(value: object, param: str) -> object:
    if value is None:
        raise missing_field(param)
    return value
