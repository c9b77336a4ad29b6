"""Hermes and Qwen: JSON between tags."""

from stanchion_gateway.dialects.dialect import CallFormat, Dialect

HERMES = Dialect(
    name="hermes",
    signs=("<tool_call>",),
    calls=CallFormat(
        openings={"<tool_call>": '\n{"name": "'},
        infix='", "arguments": ',
        separator='}\n</tool_call>\n<tool_call>\n{"name": "',
        closing="}\n</tool_call>",
    ),
    reasoning_names=("qwen3",),
)
