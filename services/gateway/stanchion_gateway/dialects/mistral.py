"""Mistral: a JSON array after a marker or, in later models, a marker before each part."""

from dataclasses import replace

from stanchion_gateway.dialects.dialect import CallFormat, Dialect

_CALLS = "[TOOL_CALLS]"
_ARRAY = CallFormat({_CALLS: '[{"name": "'}, '", "arguments": ', '}, {"name": "', "}]", id_length=9)

MISTRAL = Dialect(name="mistral", signs=(_CALLS,), calls=_ARRAY)
MISTRAL_SPACED = replace(  # the models with a SentencePiece tokenizer
    MISTRAL, variant_sign=f"{_CALLS} [", calls=replace(_ARRAY, openings={_CALLS: ' [{"name": "'})
)
MISTRAL_ARGS = replace(
    MISTRAL,
    variant_sign="[ARGS]",
    calls=CallFormat({_CALLS: ""}, "[ARGS]", _CALLS, "", id_length=9),
)
