"""Decides which tools a model may call, from `tools` and `tool_choice`."""

from stanchion_gateway.dialects.dialect import ToolFormat
from stanchion_gateway.dialects.layout import CallableTool, Calls
from stanchion_gateway.protocols.openai.options import Conversation, Function, NamedTool, ToolSubset
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import bad_request

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def read_calls(
    conversation: Conversation, tool_format: ToolFormat, settings: GatewaySettings
) -> Calls | None:
    """None if the model is not to call anything."""
    tools = _read_tools(conversation, settings.max_tools)
    choice = conversation.tool_choice
    if isinstance(choice, NamedTool):
        mode, names = "named", [choice.function.name]
    elif isinstance(choice, ToolSubset):
        subset = choice.allowed_tools
        mode, names = subset.mode, [tool.function.name for tool in subset.tools]
    else:
        mode, names = choice, list(tools)

    for name in names:
        if name not in tools:
            message = f"tool_choice names {name[:128]!r}, which is not among the tools; add it."
            raise bad_request(message, param="tool_choice")
    if mode == "required" and not names:
        message = "tool_choice requires a call, but there is no tool to call; add one to tools."
        raise bad_request(message, param="tool_choice")
    if mode == "none" or not names:
        return None
    if mode == "auto" and not settings.enable_auto_tool_choice:
        raise bad_request(
            'tool_choice "auto" is switched off on this server; name a tool, use "required", or '
            "start the server with --enable-auto-tool-choice.",
            param="tool_choice",
        )
    return Calls(
        tool_format,
        tuple(tools[name] for name in dict.fromkeys(names)),
        is_required=mode != "auto",
        allows_several=mode != "named"
        and conversation.parallel_tool_calls
        and tool_format.allows_several,
    )


def _read_tools(conversation: Conversation, max_tools: int) -> dict[str, CallableTool]:
    if len(conversation.tools) > max_tools:
        message = f"tools may hold at most {max_tools} tools, got {len(conversation.tools)}."
        raise bad_request(message, param="tools", code="limit_exceeded")
    tools: dict[str, CallableTool] = {}
    for index, tool in enumerate(conversation.tools):
        function, param = tool.function, f"tools[{index}].function"
        if function.name in tools:
            message = f"Two tools are named {function.name!r}; give each a name of its own."
            raise bad_request(message, param=f"{param}.name")
        tools[function.name] = _callable(function, f"{param}.parameters")
    return tools


def _callable(function: Function, param: str) -> CallableTool:
    schema = function.parameters or _NO_PARAMETERS
    kind = schema.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        message = f'{param} must have the type "object"; make the value a property of one.'
        raise bad_request(message, param=param)
    return CallableTool(function.name, {**schema, "type": "object"}, function.strict, param)
