"""The shapes of bodies, and the errors that say where a value departs from one."""

import json
import re
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails

from stanchion_gateway.field_errors import bad_field, missing_field, unsupported_field
from stanchion_gateway.pipeline.tasks import Prompt
from stanchion_shared.errors import RequestError, bad_request

Valid = TypeVar("Valid", bound="Shape")
Value = TypeVar("Value")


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
Prompts = str | Texts | TokenIds | Annotated[list[TokenIds], FAIL_FAST]
Schema = dict[str, Any] | bool
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]

_UNLIMITED: tuple[object, ...] = (-1, [])  # how other servers' clients ask for no limit
_URL_SECRETS = re.compile(r'(://)(?:[^\s"]*@)?([^\s"?]*)[^\s"]*')  # a password, and a signature
_MAPS = ("logit_bias", "metadata")  # their keys are data, and no part of a field's name


class Unsupported(NamedTuple):
    """A field that would change the answer and is not implemented."""

    advice: str
    harmless: tuple[object, ...] = ()  # besides false and empty values...
    counts_when_empty: bool = False  # ...unless even those ask for something


Refusals = dict[str, Unsupported | str]  # by field; a text is the advice


class Shape(BaseModel):
    """Null means absent, and unknown fields are ignored."""

    # Frozen, so that a default which is a shape is not copied for each request.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=())
    unsupported: ClassVar[Refusals] = {}
    synonyms: ClassVar[dict[str, str]] = {}  # other servers' names for our fields

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        cls._refuse_unsupported(present)
        for name, ours in cls.synonyms.items():
            value = present.pop(name, [])
            if value not in _UNLIMITED and present.setdefault(ours, value) != value:
                raise bad_field(name, f"and {ours} mean the same but differ; send only {ours}")
        return present

    @classmethod
    def _refuse_unsupported(cls, present: dict[str, Any]) -> None:
        for name in filter(present.__contains__, cls.unsupported):
            rule = Unsupported(rule) if isinstance(rule := cls.unsupported[name], str) else rule
            if (present[name] or rule.counts_when_empty) and present[name] not in rule.harmless:
                raise unsupported_field(name, rule.advice)


def absent(name: str) -> ValidationError:
    """For a validator to raise, where other fields make this one required."""
    error = InitErrorDetails(type="missing", loc=(name,), input=None)
    return ValidationError.from_exception_data(name, [error])


def required(value: Value | None, param: str) -> Value:
    if value is None:
        raise missing_field(param)
    return value


def split_prompts(given: Prompts) -> list[Prompt]:
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    return cast(list[Prompt], [given] if is_one else given)


def validate(shape: type[Valid], value: Any) -> Valid:
    if not isinstance(value, dict):
        raise bad_request(f"The request body must be a JSON object, got {_show(value)}.")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        raise _explain(error, value, shape.synonyms) from None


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
    return bad_field(param, f"{complaint}, got {_show(details['input'])}")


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
    text = _URL_SECRETS.sub(r"\1\2", json.dumps(value, ensure_ascii=False, default=str)[:4096])
    return text if len(text) <= 60 else f"{text[:57]}..."
