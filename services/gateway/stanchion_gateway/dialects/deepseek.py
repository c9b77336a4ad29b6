"""DeepSeek: a marker around each part."""

from stanchion_gateway.dialects.dialect import CallFormat, Dialect

_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)

DEEPSEEK_V3 = Dialect(
    name="deepseek_v3",
    signs=(_CALLS_BEGIN, "```json"),
    calls=CallFormat(
        openings={_CALLS_BEGIN: f"{_CALL_BEGIN}function{_SEP}"},
        infix="\n```json\n",
        separator=f"\n```{_CALL_END}\n{_CALL_BEGIN}function{_SEP}",
        closing=f"\n```{_CALL_END}{_CALLS_END}",
    ),
    reasoning_names=("deepseek_r1", "deepseek_v3"),
)
DEEPSEEK_V31 = Dialect(
    name="deepseek_v31",
    signs=(_CALLS_BEGIN,),
    calls=CallFormat(
        {_CALLS_BEGIN: _CALL_BEGIN}, _SEP, _CALL_END + _CALL_BEGIN, _CALL_END + _CALLS_END
    ),
)
