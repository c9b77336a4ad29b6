"""Anthropic's tools, and the choice among them."""

from typing import Any, Literal, Self

from pydantic import model_validator

from stanchion_gateway.pipeline.tasks import Tool
from stanchion_gateway.protocols.shapes import Shape, ToolName, absent


class ToolDefinition(Shape):
    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Anthropic runs it, or has taught its own models a schema that no request holds."""
        return self.type not in ("custom", "function")

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.name is None and not self.is_hosted:
            raise absent("name")
        return self

    def neutral(self) -> Tool:
        return Tool(self.name or "", self.description, self.input_schema, self.strict)


class ChosenTool(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _require_name(self) -> Self:
        if self.name is None and self.type == "tool":
            raise absent("name")
        return self
