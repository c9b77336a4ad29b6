"""How each family of models writes its tool calls."""

import hashlib
import secrets
from dataclasses import dataclass

from stanchion_gateway.settings import ToolCallParser


@dataclass(frozen=True)
class ToolFormat:
    """Calls are: an opening, NAME infix ARGUMENTS, the same again after each separator, closing."""

    openings: dict[str, str]  # a trigger that commits the model to a call, and what follows it
    infix: str
    separator: str
    closing: str
    allows_several: bool = True
    id_length: int | None = None  # for a template that accepts no other

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """The text of some (name, arguments) pairs."""
        trigger, rest = list(self.openings.items())[-1]
        body = self.separator.join(name + self.infix + arguments for name, arguments in calls)
        return trigger + rest + body + self.closing

    def new_call_id(self) -> str:
        digits = secrets.token_hex(12)
        return digits[: self.id_length] if self.id_length else f"call_{digits}"

    def fit_call_id(self, call_id: str) -> str:
        """An id from the history, which another model may have made, as the template wants it."""
        if self.id_length is None or (len(call_id) == self.id_length and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[: self.id_length]


def _deepseek(words: str) -> str:
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


_CALLS_BEGIN, _CALLS_END = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL_BEGIN, _CALL_END = _deepseek("tool call begin"), _deepseek("tool call end")
_SEP = _deepseek("tool sep")

HERMES = ToolFormat(
    openings={"<tool_call>": '\n{"name": "'},
    infix='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
LLAMA3 = ToolFormat(
    openings={"<|python_tag|>": '{"name": "', '{"name": "': ""},
    infix='", "parameters": ',
    separator='}; {"name": "',
    closing="}",
    allows_several=False,  # its template refuses a turn with two calls
)
MISTRAL = ToolFormat(
    openings={"[TOOL_CALLS]": '[{"name": "'},
    infix='", "arguments": ',
    separator='}, {"name": "',
    closing="}]",
    id_length=9,
)
MISTRAL_SPACED = ToolFormat(  # the models with a SentencePiece tokenizer
    openings={"[TOOL_CALLS]": ' [{"name": "'},
    infix=MISTRAL.infix,
    separator=MISTRAL.separator,
    closing=MISTRAL.closing,
    id_length=9,
)
MISTRAL_ARGS = ToolFormat(
    openings={"[TOOL_CALLS]": ""}, infix="[ARGS]", separator="[TOOL_CALLS]", closing="", id_length=9
)
DEEPSEEK_V3 = ToolFormat(
    openings={_CALLS_BEGIN: f"{_CALL_BEGIN}function{_SEP}"},
    infix="\n```json\n",
    separator=f"\n```{_CALL_END}\n{_CALL_BEGIN}function{_SEP}",
    closing=f"\n```{_CALL_END}{_CALLS_END}",
)
DEEPSEEK_V31 = ToolFormat(
    openings={_CALLS_BEGIN: _CALL_BEGIN},
    infix=_SEP,
    separator=_CALL_END + _CALL_BEGIN,
    closing=_CALL_END + _CALLS_END,
)


def choose_format(parser: ToolCallParser, template_source: str) -> ToolFormat:
    match _detect(template_source) if parser == "auto" else parser:
        case "llama3_json":
            return LLAMA3
        case "mistral" if "[ARGS]" in template_source:
            return MISTRAL_ARGS
        case "mistral":
            return MISTRAL_SPACED if "[TOOL_CALLS] [" in template_source else MISTRAL
        case "deepseek_v3":
            return DEEPSEEK_V3
        case "deepseek_v31":
            return DEEPSEEK_V31
        case _:  # most models have met Hermes' format in training, so it is the generic one too
            return HERMES


def _detect(source: str) -> ToolCallParser:
    if "<tool_call>" in source:
        return "hermes"
    if "[TOOL_CALLS]" in source:
        return "mistral"
    if _CALLS_BEGIN in source:
        return "deepseek_v3" if "```json" in source else "deepseek_v31"
    if "<|start_header_id|>" in source and "ipython" in source:
        return "llama3_json"
    return "generic"
