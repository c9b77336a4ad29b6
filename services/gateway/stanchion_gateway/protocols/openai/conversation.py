"""The fields that decide a chat's prompt, and the neutral chat that they make."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from stanchion_gateway.field_errors import bad_field, missing_field
from stanchion_gateway.pipeline import tasks
from stanchion_gateway.protocols.left_out import LeftOut, unreadable_media
from stanchion_gateway.protocols.openai.constraints import ConstraintFields
from stanchion_gateway.protocols.openai.custom_tools import InputGrammar, as_call, as_function
from stanchion_gateway.protocols.openai.options import GenerationRequest
from stanchion_gateway.protocols.shapes import (
    FAIL_FAST,
    Count,
    Refusals,
    Shape,
    ToolName,
    Unsupported,
    absent,
)
from stanchion_gateway.settings import OWN_VARIABLES
from stanchion_shared.errors import bad_request

_CHAT_NAMES = tasks.FieldNames(
    prompt="messages",
    logprobs="top_logprobs",
    tool_name="tools[{}].function.name",
    tool_schema="tools[{}].function.parameters",
)
_FUNCTIONS_NAMES = _CHAT_NAMES._replace(
    tool_name="functions[{}].name", tool_schema="functions[{}].parameters"
)
_MAX_TURNS_OF_IMAGES = 64
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")
_IMAGE_PARTS = ("image_url", "input_image")


class ImageUrl(Shape):
    url: str = ""


class ContentPart(Shape):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl = ""
    file_id: str = ""

    @property
    def image_source(self) -> str | tasks.FileId:
        url = self.image_url if isinstance(self.image_url, str) else self.image_url.url
        return tasks.FileId(self.file_id) if self.file_id and not url else url


# Text is tried first and alone, since trying it as a part takes a hundred times as long.
Part = Annotated[str | ContentPart, Field(union_mode="left_to_right")]
Content = str | Annotated[list[Part], FAIL_FAST]


class FunctionCall(Shape):
    name: str
    arguments: str | dict[str, Any] = "{}"


class CustomCall(Shape):
    name: str
    input: str = ""


class _ByType(Shape):
    """Its `type` names the field that holds the rest."""

    type: Literal["function", "custom"] = "function"

    @model_validator(mode="after")
    def _require_the_rest(self) -> Self:
        if getattr(self, self.type) is None:
            raise absent(self.type)
        return self


class ToolCall(_ByType):
    id: str = ""
    function: FunctionCall | None = None
    custom: CustomCall | None = None

    def neutral(self) -> tasks.ToolCall:
        call = getattr(self, self.type)
        if isinstance(call, CustomCall):
            return as_call(self.id, call.name, call.input)
        return tasks.ToolCall(self.id, call.name, call.arguments)


class Message(Shape):
    unsupported: ClassVar[Refusals] = {"images": "send parts of type image_url in content"}

    role: Literal[tasks.Role, "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = Field([])
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

    def neutral(
        self, param: str, function_call_id: str, left_out: LeftOut, is_needed: bool
    ) -> tasks.Message:
        """The older form of a call and its result has no id, though templates want one."""
        if self.content is None and self.role not in ("assistant", "function"):
            raise missing_field(f"{param}.content")
        given = self.content or self.refusal or ""
        content = content_text(given, f"{param}.content", left_out, is_needed=is_needed)
        if self.role == "function":
            return tasks.Message("tool", content, self.name, call_id=function_call_id)
        calls = [each.neutral() for each in self.tool_calls]
        if self.function_call and not calls:
            calls = [tasks.ToolCall(function_call_id, **vars(self.function_call))]
        reasoning = self.reasoning_content or self.reasoning
        return tasks.Message(self.role, content, self.name, reasoning, calls, self.tool_call_id)


class Described(Shape):
    name: ToolName
    description: str | None = None


class Function(Described):
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def neutral(self) -> tasks.Tool:
        return tasks.Tool(**self.model_dump(exclude_unset=True, include=set(Function.model_fields)))


class InputFormat(Shape):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _require_grammar(self) -> Self:
        if self.type == "grammar" and self.grammar is None:
            raise absent("grammar")
        return self


class Custom(Described):
    format: InputFormat = InputFormat()

    def neutral(self) -> tasks.Tool:
        return as_function(self.name, self.description, self.format.grammar)


class Tool(_ByType):
    function: Function | None = None
    custom: Custom | None = None

    def neutral(self) -> tasks.Tool:
        tool: Function | Custom = getattr(self, self.type)
        return tool.neutral()


class FunctionName(Shape):
    name: str


class NamedTool(_ByType):
    function: FunctionName | None = None
    custom: FunctionName | None = None

    @property
    def name(self) -> str:
        chosen: FunctionName = getattr(self, self.type)
        return chosen.name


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
        for name in OWN_VARIABLES:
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
    # The older form of those two, which allows one call in a turn.
    functions: Annotated[list[Function], FAIL_FAST] = Field([])
    function_call: Literal["none", "auto"] | FunctionName = "auto"

    def field_names(self) -> tasks.FieldNames:
        indices = (index for index, tool in enumerate(self.tools) if tool.type == "custom")
        own = {i: (f"tools[{i}].custom.name", f"tools[{i}].custom.format") for i in indices}
        return _FUNCTIONS_NAMES if self.functions else _CHAT_NAMES._replace(of_tools=own)

    def chat(self, left_out: LeftOut) -> tasks.Chat:
        messages, num_function_calls = list[tasks.Message](), 0
        for index, message in enumerate(self.messages):
            num_function_calls += message.function_call is not None
            is_result = message.role in ("tool", "function") or follows_result(messages)
            param, call_id = f"messages[{index}]", f"call_{num_function_calls}"
            messages.append(message.neutral(param, call_id, left_out, is_needed=not is_result))
        if self.functions or isinstance(self.function_call, FunctionName):
            functions = [function.neutral() for function in self.functions]
            return self._chat(messages, functions, self._function_choice())
        match given := self.tool_choice:
            case NamedTool():
                choice = tasks.ToolChoice("required", [given.name], allows_several=False)
            case ToolSubset(allowed_tools=subset):
                choice = tasks.ToolChoice(subset.mode, [tool.name for tool in subset.tools])
            case _:
                choice = tasks.ToolChoice(given)
        return self._chat(messages, [tool.neutral() for tool in self.tools], choice)

    def _function_choice(self) -> tasks.ToolChoice:
        if self.tools or self.tool_choice not in ("auto", self.function_call):
            param = "functions" if self.functions else "function_call"
            raise bad_field(param, "cannot be combined with tools or tool_choice; keep one form")
        if not isinstance(chosen := self.function_call, FunctionName):
            return tasks.ToolChoice(chosen, allows_several=False)
        if all(function.name != chosen.name for function in self.functions):
            complaint = f"names {chosen.name[:128]!r}, which is not among the functions; add it"
            raise bad_field("function_call", complaint)
        return tasks.ToolChoice("required", [chosen.name], allows_several=False)


class ChatOptions(GenerationRequest, TemplateOptions):
    unsupported = GenerationRequest.unsupported | {
        "audio": "only text is generated",
        "chat_template": "start the worker with --chat-template",
        "echo": "use /v1/completions",
        "mm_processor_kwargs": "start the worker with --mm-processor-kwargs",
        "modalities": Unsupported("only text is generated", (["text"],)),
        "web_search_options": Unsupported(
            "offer a search function in tools", counts_when_empty=True
        ),
    }

    logprobs: bool = False
    top_logprobs: Count | None = None
    verbosity: str = "medium"

    def _hints(self) -> LeftOut:
        left_out = LeftOut()
        if self.verbosity != "medium":
            left_out.hint("verbosity")
        return left_out


def follows_result(messages: list[tasks.Message]) -> bool:
    """Clients put the images that tools return in the user's turns after the results."""
    roles = (message.role for message in messages[: -_MAX_TURNS_OF_IMAGES - 1 : -1])
    return next((role for role in roles if role != "user"), None) == "tool"


def content_text(
    content: Content, param: str, left_out: LeftOut, *, is_needed: bool = False
) -> str:
    """A part that the model cannot read is left out, or refused if the content `is_needed`."""
    if isinstance(content, str):
        return content
    texts = (_text(part, f"{param}[{i}]", left_out, is_needed) for i, part in enumerate(content))
    return "\n".join(texts)


def _text(part: ContentPart | str, param: str, left_out: LeftOut, is_needed: bool) -> str:
    if isinstance(part, str):
        return part
    if part.type in _IMAGE_PARTS:
        return left_out.image(tasks.Image(param, part.image_source, part.type, is_needed))
    if part.type not in _TEXT_PARTS:
        if is_needed:
            raise unreadable_media(part.type, param)
        return left_out.media(part.type)
    if part.image_url:
        raise bad_field(f"{param}.image_url", "is in a text part; give it a part of type image_url")
    text = part.refusal if part.type == "refusal" else part.text
    if text is None:
        raise missing_field(f"{param}.text")
    return text
