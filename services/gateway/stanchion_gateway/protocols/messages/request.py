"""A request to /v1/messages or its count_tokens, and its task."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import Chat, FieldNames, GenerationTask, Message, ToolChoice
from stanchion_gateway.protocols.adapter import Endpoint, Generate, Tokenize, Work
from stanchion_gateway.protocols.left_out import LeftOut, forced_hosted_tool
from stanchion_gateway.protocols.messages import blocks
from stanchion_gateway.protocols.messages.tool_list import ChosenTool, ToolDefinition
from stanchion_gateway.protocols.messages.writer import MessagesWriter, error_body
from stanchion_gateway.protocols.openai.constraints import Asked
from stanchion_gateway.protocols.openai.conversation import ChatOptions
from stanchion_gateway.protocols.openai.options import synonyms_with
from stanchion_gateway.protocols.shapes import FAIL_FAST, Count, Schema, Shape, Texts, Unsupported
from stanchion_shared.dialects.probes import THINKING_SWITCHES
from stanchion_shared.errors import Problem, RequestError

_OF_CHAT = {name: rule for name, rule in ChatOptions.unsupported.items() if name != "system"}
_USE_CHAT = "use /v1/chat/completions"
_LIMITS = synonyms_with("max_tokens", "max_output_tokens", "max_completion_tokens")
_NAMES = FieldNames(prompt="messages", stop="stop_sequences")
_EFFORTS = {"xhigh": "high", "max": "high"}  # open models know no higher one


class Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class OutputFormat(Shape):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Shape):
    format: OutputFormat | None = None
    effort: str | None = None


class Thread(Shape):
    """None is kept. Told that theirs is gone, Anthropic's SDKs send the whole conversation."""

    type: Literal["create", "continue"]

    @model_validator(mode="after")
    def _find(self) -> Self:
        if self.type == "continue":
            message = "This server keeps no threads; send the whole conversation in messages."
            raise RequestError(Problem(404, "thread_not_found", message, "thread"))
        return self


class _Prompted(ChatOptions):
    synonyms = {k: v for k, v in _LIMITS.items() if v != "stop"} | {"stop": "stop_sequences"}
    unsupported = _OF_CHAT | {
        **dict.fromkeys(("instructions", "system_prompt"), "use system"),
        **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), _USE_CHAT),
        "compaction": "ask the model for a summary",
        "functions": "use tools",
        "n": Unsupported(_USE_CHAT, (1,)),
    }

    messages: Annotated[list[blocks.Turn], Field(min_length=1), FAIL_FAST]
    system: blocks.Content = ""
    tools: Annotated[list[ToolDefinition], FAIL_FAST] = Field([])
    tool_choice: ChosenTool = ChosenTool()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    stop_sequences: Texts = Field([])
    thread: Thread | None = None
    context_management: Any = None
    mcp_servers: Any = None

    def _generation(self, max_depth: int, max_tokens: int | None) -> GenerationTask:
        left_out = self._hints()
        for param in ("context_management", "mcp_servers", "thread"):
            if getattr(self, param):
                left_out.hint(param)
        tools, removed = self._tools(left_out)
        messages = self._messages(left_out)
        choice = self._choice([tool.name or "" for tool in tools.values()], removed)
        chat = self._chat(messages, [tool.neutral() for tool in tools.values()], choice)
        chat = chat._replace(may_join_turns=True)
        if messages[-1].role == "assistant":
            chat = chat._replace(ending="continued")
        fields = {i: (f"{param}.name", f"{param}.input_schema") for i, param in enumerate(tools)}
        task = self._task(
            max_depth,
            prompt=self._with_thinking(chat),
            max_tokens=max_tokens,
            names=_NAMES._replace(of_tools=fields),
            ignored=left_out.notes,
            images=left_out.images,
        )
        if self.thinking and self.thinking.budget_tokens is not None:
            task = replace(task, thinking_token_budget=self.thinking.budget_tokens)
        return replace(task, stop=self.stop_sequences)

    def _asked(self) -> Iterator[Asked]:
        forms = {"output_config.format": self.output_config.format}
        for param, form in (forms | {"output_format": self.output_format}).items():
            yield param, "json_schema", form.schema_ if form else None
        yield from super()._asked()

    def _messages(self, left_out: LeftOut) -> list[Message]:
        system = blocks.system_text(self.system, left_out)
        messages = [Message("system", system)] if system else []
        messages += blocks.read_turns(self.messages, left_out)
        if messages and messages[-1].calls:
            raise bad_field("messages", "ends with a tool_use; add a turn with its tool_result")
        if messages and messages[-1] == Message("assistant"):  # nothing is filled in
            messages.pop()
        if not messages:
            raise bad_field("messages", "has no content; add a user's turn")
        return messages

    def _tools(self, left_out: LeftOut) -> tuple[dict[str, ToolDefinition], set[str | None]]:
        """Those to show, by their fields, and the names of those that have been removed since.

        A deferred tool is shown from the start: adding it later would change the prompt's head.
        """
        offered = {f"tools[{index}]": tool for index, tool in enumerate(self.tools)}
        places = {tool.name: param for param, tool in offered.items()}
        removed: set[str | None] = set()
        for param, block in blocks.tool_changes(self.messages):
            if tool := block.tool.definition:
                offered[places.setdefault(tool.name, f"{param}.tool.definition")] = tool
            change = removed.add if block.type == "tool_removal" else removed.discard
            change(tool.name if tool else block.tool.name)
        for tool in offered.values():
            if tool.is_hosted:
                left_out.tool(tool.type)
        return {param: tool for param, tool in offered.items() if not tool.is_hosted}, removed

    def _choice(self, names: list[str], removed: set[str | None]) -> ToolChoice:
        chosen = self.tool_choice
        for tool in self.tools:
            is_named = chosen.type == "tool" and chosen.name == tool.name
            if tool.is_hosted and (is_named or (chosen.type == "any" and not names)):
                raise forced_hosted_tool(tool.type)
        if chosen.type == "tool":
            return ToolChoice("required", [chosen.name or ""], allows_several=False)
        return ToolChoice(
            "required" if chosen.type == "any" else chosen.type,
            [name for name in names if name not in removed],
            allows_several=not chosen.disable_parallel_tool_use,
        )

    def _with_thinking(self, chat: Chat) -> Chat:
        """In this API a model thinks only when it is asked to."""
        if self.thinking is None:
            return chat._replace(template_defaults=dict.fromkeys(THINKING_SWITCHES, False))
        thinks = self.thinking.type != "disabled"
        variables = {**dict.fromkeys(THINKING_SWITCHES, thinks), **chat.template_variables}
        if thinks and (effort := self.output_config.effort):
            chat = chat._replace(reasoning_effort=_EFFORTS.get(effort, effort))
        return chat._replace(template_variables=variables)


class MessagesRequest(_Prompted):
    """A chat's other fields, such as `seed` and `min_p`, work here too."""

    max_tokens: Count

    def translate(self, max_depth: int) -> Generate:
        hides_thinking = self.thinking is not None and self.thinking.display == "omitted"
        task = self._generation(max_depth, self.max_tokens)
        return Generate(task, partial(MessagesWriter, hides_thinking=hides_thinking))


class CountTokensRequest(_Prompted):
    def translate(self, max_depth: int) -> Work:
        task = self._generation(max_depth, None)
        return Tokenize(task, lambda _, token_ids: {"input_tokens": len(token_ids)})


_endpoint = partial(Endpoint, tag="Anthropic", error_body=error_body, id_header="request-id")
ENDPOINTS = (
    _endpoint("messages", ["/v1/messages"], [MessagesRequest], "Anthropic's Messages API."),
    _endpoint("count_tokens", ["/v1/messages/count_tokens"], [CountTokensRequest]),
)
