"""Arguments that only vLLM acts on: ignored if they cannot change an answer, or else refused."""

from collections.abc import Mapping, Sized
from dataclasses import field, fields
from typing import Any

# Of every method of `LLM`. None marks one that is ignored.
_CALL_ARGUMENTS = {
    "lora_request": "only generate() and chat() take an adapter",
    "mm_processor_kwargs": None,  # a model that takes images refuses them
    "priority": None,  # a call returns all its outputs at once
}


def ignored(default: object = None) -> Any:
    """A field of a dataclass."""
    return field(default=default, repr=False, compare=False, kw_only=True, metadata={"advice": ""})


def refused(advice: str) -> Any:
    """A field of a dataclass that is read by `working_fields`."""
    return field(default=None, repr=False, kw_only=True, metadata={"advice": advice})


def working_fields(params: Any) -> dict[str, Any]:
    """Those that are neither ignored nor refused. Raises `ValueError` if a refused one is set."""
    for each in fields(params):
        if advice := each.metadata.get("advice"):
            refuse_if_set(each.name, getattr(params, each.name), advice)
    return {each.name: getattr(params, each.name) for each in fields(params) if not each.metadata}


def check_arguments(method: str, arguments: Mapping[str, object]) -> None:
    """`arguments` are those that the method has no parameter for."""
    for name, value in arguments.items():
        if name not in _CALL_ARGUMENTS:
            raise TypeError(f"LLM.{method} has no argument {name}; see help(LLM.{method}).")
        if advice := _CALL_ARGUMENTS[name]:
            refuse_if_set(name, value, advice)


def refuse_if_set(name: str, value: object, advice: str) -> None:
    """Zero counts as set, since it may be a token's id."""
    is_empty = isinstance(value, Sized) and len(value) == 0
    if not (value is None or value is False or is_empty):
        raise ValueError(f"{name} is not supported; {advice}.")
