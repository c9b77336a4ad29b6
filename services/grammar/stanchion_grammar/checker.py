"""The checker process's job: the last guard on a finished answer."""

from functools import lru_cache

import msgspec

from stanchion_grammar.processes.jobs import Reply
from stanchion_grammar.refusal import GrammarError
from stanchion_grammar.schema.document import Document
from stanchion_grammar.schema.validation import Validator
from stanchion_grammar.strict_json import parse_json, parse_source
from stanchion_shared.wire.messages import AnswerChecked, CheckAnswer
from stanchion_shared.wire.sequences import GrammarSpec

_MAX_CACHED_SOURCE_LENGTH = 1 << 16

_decode_job = msgspec.msgpack.Decoder(CheckAnswer).decode


def handle(encoded_job: bytes) -> Reply:
    job = _decode_job(encoded_job)
    return AnswerChecked(find_violation(job.spec, job.text))


def find_violation(spec: GrammarSpec, text: str) -> str | None:
    """Regexes, grammars and structural tags have no second opinion to ask, and always pass."""
    try:
        if spec.kind == "choice":
            is_listed = text in parse_source(spec.source, "list of choices")
            return None if is_listed else "it is not one of the choices"
        if spec.kind not in ("json_schema", "json_object"):
            return None
        try:
            answer = parse_json(text)
        except ValueError as error:
            return f"it is not valid JSON: {error}"
        source = spec.source if spec.kind == "json_schema" else '{"type": "object"}'
        load = _cached_validator if len(source) <= _MAX_CACHED_SOURCE_LENGTH else _validator
        return load(source).find_violation(answer)
    except GrammarError as error:
        return f"it cannot be validated: {error}"
    except RecursionError:
        return "it is nested too deeply to validate"


def _validator(source: str) -> Validator:
    return Validator(Document(parse_source(source, "schema")))


_cached_validator = lru_cache(maxsize=64)(_validator)
