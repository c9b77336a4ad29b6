"""The shapes of bodies, and the errors that say where a value departs from one."""

import json
import re
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from stanchion_shared.errors import RequestError, bad_request

Valid = TypeVar("Valid", bound="Shape")


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


NUMERIC = BeforeValidator(_refuse_boolean)
FAIL_FAST = Field(fail_fast=True)  # or a long list of wrong items makes as many errors
Count = Annotated[int, Field(ge=0), NUMERIC]
PositiveCount = Annotated[int, Field(ge=1), NUMERIC]
TokenIds = Annotated[list[StrictInt], FAIL_FAST]
Texts = Annotated[list[str], FAIL_FAST]
Schema = dict[str, Any] | bool

_UNLIMITED: tuple[object, ...] = (-1, [])  # how other servers' clients ask for no limit
_MAPS = ("logit_bias", "metadata")  # their keys are data, and no part of a field's name


class Unsupported(NamedTuple):
    """A field that would change the answer and is not implemented."""

    advice: str
    harmless: tuple[object, ...] = ()  # besides false and empty values...
    counts_when_empty: bool = False  # ...unless even those ask for something


class Shape(BaseModel):
    """Null means absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[dict[str, Unsupported]] = {}
    synonyms: ClassVar[dict[str, str]] = {}  # other servers' names for our fields

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, field in cls.unsupported.items():
            is_used = given.get(name) is not None if field.counts_when_empty else given.get(name)
            if is_used and given[name] not in field.harmless:
                raise unsupported_field(name, field.advice)
        present = {name: value for name, value in given.items() if value is not None}
        for name, ours in cls.synonyms.items():
            value = present.pop(name, [])
            if value not in _UNLIMITED and present.setdefault(ours, value) != value:
                message = f"{name} and {ours} mean the same but differ; send only {ours}."
                raise bad_request(message, param=name)
        return present


def validate(shape: type[Valid], value: Any) -> Valid:
    if not isinstance(value, dict):
        raise bad_request(f"The request body must be a JSON object, got {_show(value)}.")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise _explain(error, value, shape.synonyms) from None


def missing_field(param: str) -> RequestError:
    return bad_request(f"{param} is required.", param=param, code="missing_required_parameter")


def unsupported_field(param: str, advice: str) -> RequestError:
    message = f"{param} is not supported; {advice}."
    return bad_request(message, param=param, code="unsupported_parameter")


def _explain(
    error: ValidationError, body: dict[str, Any], synonyms: dict[str, str]
) -> RequestError:
    """Reports the first field at fault. Of a union's errors, the deepest is the one meant."""
    located = [(_locate(details, body), details) for details in error.errors(include_url=False)]
    path, details = located[0]
    for other_path, other in located[1:]:
        if len(other_path) > len(path) and other_path[: len(path)] == path:
            path, details = other_path, other
    if (field := details["loc"][0]) in _MAPS:
        path = path[:1]
    path = path or [next((name for name in body if synonyms.get(name) == field), field)]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]
    if details["type"] == "missing":
        return missing_field(param)
    complaint = details["msg"].removeprefix("Value error, ")
    complaint = re.sub(r"^\w+ should| after validation.*| or instance of \w+", _reword, complaint)
    return bad_request(f"{param} {complaint}, got {_show(details['input'])}.", param=param or None)


def _reword(match: re.Match[str]) -> str:
    return "must" if match[0].endswith("should") else ""


def _locate(details: ErrorDetails, body: Any) -> list[str | int]:
    """The error's path through the body, without the names that pydantic gives to unions."""
    path: list[str | int] = []
    for position, step in enumerate(details["loc"], 1):
        is_key = isinstance(body, dict) and step in body
        if is_key or (isinstance(body, list) and isinstance(step, int) and step < len(body)):
            path.append(step)
            body = body[step]
        elif details["type"] == "missing" and position == len(details["loc"]):
            path.append(step)
    return path


def _show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
