"""Every dialect, and which of them a model writes, by its flags or else by its chat template."""

from stanchion_gateway.dialects.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from stanchion_gateway.dialects.dialect import Dialect, ReasoningFormat
from stanchion_gateway.dialects.hermes import HERMES
from stanchion_gateway.dialects.llama3 import LLAMA3
from stanchion_gateway.dialects.mistral import MISTRAL, MISTRAL_ARGS, MISTRAL_SPACED

# The first that fits is taken.
DIALECTS = (HERMES, MISTRAL_ARGS, MISTRAL_SPACED, MISTRAL, DEEPSEEK_V3, DEEPSEEK_V31, LLAMA3)

REASONING_FORMATS = {name: each.reasoning for each in DIALECTS for name in each.reasoning_names}


def choose_dialect(name: str, template: str) -> Dialect:
    if name == "auto":
        signed = (each.name for each in DIALECTS if all(sign in template for sign in each.signs))
        name = next(signed, "generic")
    named = (each for each in DIALECTS if each.name == name and each.variant_sign in template)
    return next(named, HERMES)  # most models have met it in training, so it is the generic one too


def choose_reasoning(name: str, dialect: Dialect, template: str) -> ReasoningFormat | None:
    """None if the model does not think."""
    if name == "auto" and dialect.reasoning.end in template:
        return dialect.reasoning
    return REASONING_FORMATS.get(name)
