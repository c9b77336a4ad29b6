"""Turns a settings class into command-line flags, and flags back into settings.

pydantic-settings can do so too, but for our lists and help each of its options must be overridden.
"""

import argparse
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings, SettingsError

from stanchion_shared.errors import StartupError

Settings = TypeVar("Settings", bound=BaseSettings)

_PREFIX = "STANCHION_"
# A repeated flag usually overrides a script's default. With these it asks for both values.
_SUBJECTS = ("model", "served_model_name", "input_file", "output_file", "url")
_SHORT_FLAGS = {"input_file": ["-i"], "output_file": ["-o"]}


class _StoreOnce(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        if (first := vars(namespace).setdefault(self.dest, value)) != value:
            subject = self.dest.replace("_", " ")
            raise StartupError(f"Two {subject}s were given, {first} and {value}; name one")


def add_flags(
    parser: argparse.ArgumentParser,
    settings_class: type[BaseSettings],
    positional: str = "",
    metavar: str = "",
) -> None:
    for name, field in settings_class.model_fields.items():
        options: dict[str, Any] = {"default": argparse.SUPPRESS, "help": _help(field)}
        kind = _without_none(field.annotation)
        if kind is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is list:
            options.update(action="extend", nargs="+", metavar="VALUE")
        elif typing.get_origin(kind) is Literal:
            values = typing.get_args(kind)
            options.update(type=type(values[0]), metavar=f"{{{','.join(map(str, values))}}}")
        else:
            options["metavar"] = name.rpartition("_")[2].upper()
            options["action"] = _StoreOnce if name in _SUBJECTS else "store"
        parser.add_argument(*_SHORT_FLAGS.get(name, []), _flag(name), **options)
        if name == positional:
            nargs = "*" if "nargs" in options else "?"
            options.update(nargs=nargs, metavar=metavar, help=f"the same as {_flag(name)}")
            parser.add_argument(name, **options)


def normalise(arguments: list[str]) -> list[str]:
    """vLLM reads underscores in a flag's name as dashes, and its users' scripts rely on that."""
    return [
        re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in arguments
    ]


def read_settings(settings_class: type[Settings], given: Mapping[str, Any]) -> Settings:
    """Flags win over variables."""
    try:
        return settings_class(**given)
    except SettingsError as error:
        raise StartupError(f"Cannot read the {_PREFIX} variables: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0]) if first["loc"] else ""
        if first["type"] == "missing":
            raise StartupError(f"No {name} was given; name one, or set {_variable(name)}") from None
        source = _flag(name) if name in given else _variable(name)
        is_secret = not name or "Secret" in str(settings_class.model_fields[name].annotation)
        value = "" if is_secret else f", got {first['input']!r}"
        raise StartupError(f"{source}: {first['msg']}{value}") from None


def as_variables(given: Mapping[str, Any]) -> dict[str, str]:
    """For child processes. Unlike its arguments, a process's variables are not shown to all."""
    return {
        _variable(name): ",".join(value) if isinstance(value, list) else str(value)
        for name, value in given.items()
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return _PREFIX + name.upper()


def _help(field: FieldInfo) -> str:
    text, default = field.description or "", field.default
    if isinstance(default, bool):
        text += f" (default: {'on' if default else 'off'})"
    elif isinstance(default, int) and field.annotation is ByteSize:
        text += f" (default: {ByteSize(default).human_readable()})"
    elif isinstance(default, int | float | str):
        text += f" (default: {default})"
    return text.replace("%", "%%")


def _without_none(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return next(each for each in typing.get_args(annotation) if each is not type(None))
    return annotation
