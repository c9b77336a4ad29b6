"""The fields that decide a chat's prompt, and the neutral chat that they make."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stanchion_gateway.field_errors import missing_field
from stanchion_gateway.pipeline import tasks
from stanchion_gateway.protocols.openai.constraints import ConstraintFields
from stanchion_gateway.protocols.openai.options import GenerationRequest
from stanchion_gateway.protocols.shapes import FAIL_FAST, Count, Refusals, Shape, Unsupported
from stanchion_shared.errors import bad_request

CHAT_NAMES = tasks.FieldNames(
    prompt="messages",
    logprobs="top_logprobs",
    tool_name="tools[{}].function.name",
    tool_schema="tools[{}].function.parameters",
)
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class ContentPart(Shape):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


# Text is tried first and alone, since trying it as a part takes a hundred times as long.
Part = Annotated[str | ContentPart, Field(union_mode="left_to_right")]
Content = str | Annotated[list[Part], FAIL_FAST]


class FunctionCall(Shape):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Shape):
    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Shape):
    unsupported: ClassVar[Refusals] = {
        "function_call": "use tool_calls",
        "images": "only text is read",
    }

    role: tasks.Role
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = Field([])
    tool_call_id: str | None = None

    def neutral(self, param: str) -> tasks.Message:
        if self.content is None and self.role != "assistant":
            raise missing_field(f"{param}.content")
        content = content_text(self.content or self.refusal or "", f"{param}.content")
        calls = [tasks.ToolCall(each.id, **vars(each.function)) for each in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return tasks.Message(self.role, content, self.name, reasoning, calls, self.tool_call_id)


class Function(Shape):
    name: Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def neutral(self) -> tasks.Tool:
        return tasks.Tool(**self.model_dump(exclude_unset=True, exclude={"type"}))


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


class TemplateOptions(Shape):
    parallel_tool_calls: bool = True
    documents: Annotated[list[dict[str, Any]], FAIL_FAST] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def _chat(
        self, messages: list[tasks.Message], tools: list[tasks.Tool], choice: tasks.ToolChoice
    ) -> tasks.Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true; keep one."
            raise bad_request(message, param="continue_final_message")
        for name in _OWN_VARIABLES:
            if name in self.chat_template_kwargs:
                message = f"chat_template_kwargs cannot set {name}; use the request's own field."
                raise bad_request(message, param="chat_template_kwargs")
        is_closed = self.add_generation_prompt is False
        return tasks.Chat(
            messages,
            tools,
            choice if self.parallel_tool_calls else choice._replace(allows_several=False),
            "continued" if self.continue_final_message else "closed" if is_closed else "new_turn",
            self.reasoning_effort,
            self.documents,
            self.chat_template_kwargs,
        )


class Conversation(ConstraintFields, TemplateOptions):
    messages: Annotated[list[Message], Field(min_length=1), FAIL_FAST]
    tools: Annotated[list[Tool], FAIL_FAST] = Field([])
    tool_choice: Literal["none", "auto", "required"] | NamedTool | ToolSubset = "auto"

    def chat(self) -> tasks.Chat:
        match given := self.tool_choice:
            case NamedTool():
                choice = tasks.ToolChoice("required", [given.function.name], allows_several=False)
            case ToolSubset(allowed_tools=subset):
                choice = tasks.ToolChoice(subset.mode, [t.function.name for t in subset.tools])
            case _:
                choice = tasks.ToolChoice(given)
        messages = [each.neutral(f"messages[{i}]") for i, each in enumerate(self.messages)]
        return self._chat(messages, [tool.function.neutral() for tool in self.tools], choice)


class ChatOptions(GenerationRequest, TemplateOptions):
    unsupported = GenerationRequest.unsupported | {
        "audio": "only text is generated",
        "chat_template": "start the worker with --chat-template",
        "echo": "use /v1/completions",
        "function_call": Unsupported("use tool_choice", ("none", "auto")),
        "functions": "use tools",
        "mm_processor_kwargs": "image, audio and video input are not served",
        "modalities": Unsupported("only text is generated", (["text"],)),
        "verbosity": Unsupported("ask for it in the prompt", ("medium",)),
        "web_search_options": Unsupported(
            "offer a search function in tools", counts_when_empty=True
        ),
    }

    logprobs: bool = False
    top_logprobs: Count | None = None


def content_text(content: Content, param: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text(part, f"{param}[{i}]") for i, part in enumerate(content))


def _text(part: ContentPart | str, param: str) -> str:
    if isinstance(part, str):
        return part
    if part.type not in _TEXT_PARTS:
        raise bad_request(
            f"{param} has the type {part.type[:40]!r}, but image, audio, video and file input are "
            "not supported; send text parts only.",
            param=param,
            code="unsupported_parameter",
        )
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise missing_field(f"{param}.text")
    return text
