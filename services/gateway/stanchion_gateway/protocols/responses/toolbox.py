"""The tools of /v1/responses. The model sees each as a function with a name of its own."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from stanchion_gateway.pipeline.tasks import Tool, ToolChoice
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.left_out import LeftOut, forced_hosted_tool
from stanchion_gateway.protocols.openai import custom_tools
from stanchion_gateway.protocols.shapes import FAIL_FAST, Shape, ToolName, absent, required

SEARCH = "tool_search"  # with which a client lets the model find further tools
_NAMED = ("function", "custom", "namespace")


class _GrammarType(Shape):
    type: Literal["grammar"]


class GrammarInput(custom_tools.InputGrammar, _GrammarType):
    pass


class TextInput(Shape):
    type: Literal["text"] = "text"


class _Typed(Shape):
    type: str = "function"
    name: ToolName | None = None

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.name is None and self.type in _NAMED:
            raise absent("name")
        return self


class SingleTool(_Typed):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: GrammarInput | TextInput = TextInput()
    execution: str = "server"

    @property
    def is_hosted(self) -> bool:
        return self.type not in _NAMED and (self.type, self.execution) != (SEARCH, "client")

    def neutral(self, name: str, description: str | None) -> Tool:
        if self.type == "custom":
            grammar = self.format if isinstance(self.format, GrammarInput) else None
            return custom_tools.as_function(name, description, grammar)
        strict = self.strict if "strict" in self.model_fields_set else None
        return Tool(name, description, self.parameters, strict)

    def echoed(self) -> Json:
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        own = {"format"} if self.type == "custom" else {"execution", "parameters"}
        return self.model_dump(include={"type", "name", "description", *own}, exclude_none=True)


class OfferedTool(SingleTool):
    tools: Annotated[list[SingleTool], FAIL_FAST] = Field([])  # of a namespace

    def echoed(self) -> Json:
        if self.type != "namespace":
            return super().echoed()
        members = [tool.echoed() for tool in self.tools if not tool.is_hosted]
        group = {"type": self.type, "name": self.name, "description": self.description or ""}
        return group | {"tools": members}


class NamedTool(_Typed):
    namespace: str | None = None


class ChosenTools(NamedTool):
    """One tool, or with the type `allowed_tools` those that it lists."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST] | None = None

    def echoed(self) -> Json:
        return self.model_dump(exclude_none=True, exclude={"mode"} if self.tools is None else None)


Choice = Literal["none", "auto", "required"] | ChosenTools


class Origin(NamedTuple):
    """A function as the client knows it."""

    type: str
    name: str
    namespace: str | None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self, left_out: LeftOut) -> None:
        self._left_out = left_out
        self._hosted_type = ""
        self.functions: list[Tool] = []
        self.fields: dict[int, tuple[str, str]] = {}  # as `FieldNames.of_tools`
        self.origins: dict[str, Origin] = {}  # by the name that the model sees

    def add(self, tools: Sequence[OfferedTool], param: str, *, may_repeat: bool = False) -> None:
        for index, tool in enumerate(tools):
            if tool.type != "namespace":
                self._add(tool, f"{param}[{index}]", None, "", may_repeat)
            for place, member in enumerate(tool.tools if tool.type == "namespace" else ()):
                about = "" if place else tool.description or ""  # once is enough for the group
                self._add(member, f"{param}[{index}].tools[{place}]", tool.name, about, may_repeat)

    def choice(self, given: Choice) -> ToolChoice:
        if isinstance(given, str):
            if given == "required" and self._hosted_type and not self.functions:
                raise forced_hosted_tool(self._hosted_type)
            return ToolChoice(given)
        is_one = given.type != "allowed_tools"
        chosen = [given] if is_one else required(given.tools, "tool_choice.tools")
        mode = "required" if is_one else given.mode
        names = [name for tool in chosen for name in self._names(tool)]
        if mode == "required" and chosen and not names:
            raise forced_hosted_tool(chosen[0].type)
        return ToolChoice(mode, names, allows_several=not is_one)

    def _add(
        self, tool: SingleTool, param: str, namespace: str | None, about: str, may_repeat: bool
    ) -> None:
        if tool.is_hosted or tool.type == "namespace":
            self._hosted_type = tool.type
            self._left_out.tool(tool.type)
            return
        origin = Origin(tool.type, SEARCH if tool.type == SEARCH else tool.name or "", namespace)
        name = flat_name(origin.name, namespace)
        if may_repeat and name in self.origins:
            return
        schema = "format" if tool.type == "custom" else "parameters"
        self.fields[len(self.functions)] = f"{param}.name", f"{param}.{schema}"
        description = f"{about}\n\n{tool.description or ''}".strip() if about else tool.description
        self.functions.append(tool.neutral(name, description))
        self.origins[name] = origin

    def _names(self, chosen: NamedTool) -> list[str]:
        """Empty for a hosted tool. A name that is not offered is left to be refused later."""
        if chosen.type not in _NAMED:
            return [name for name, origin in self.origins.items() if origin.type == chosen.type]
        if (given := flat_name(chosen.name or "", chosen.namespace)) in self.origins:
            return [given]
        matches = [
            name
            for name, (_, own, group) in self.origins.items()
            if given in ((group,) if chosen.type == "namespace" else (own, f"{group}.{own}"))
        ]
        return matches or [given]
