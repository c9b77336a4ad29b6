"""One value of --lora-modules."""

import json
from collections.abc import Mapping

from pydantic import BaseModel

from stanchion_shared.errors import StartupError

_MAX_NAME_LENGTH = 200
_FORMS = 'NAME=PATH or {"name": "NAME", "path": "PATH"}'


class LoraModule(BaseModel, frozen=True):
    name: str
    path: str  # a folder, or a repository on the hub


def read_modules(given: object) -> list[LoraModule]:
    """From one value or several, or from a JSON list of them, as a variable holds it."""
    values = given if isinstance(given, list | tuple) else [given] if given else []
    modules = [module for value in values for module in _read(value)]
    names = [module.name for module in modules]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise StartupError(f"--lora-modules names {repeated!r} twice; give each its own name")
    return modules


def _read(value: object) -> list[LoraModule]:
    parsed = dict(value) if isinstance(value, LoraModule) else value
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            parsed = json.loads(value)
        except ValueError as error:
            raise StartupError(f"--lora-modules is not JSON ({error}); give {_FORMS}") from None
    if isinstance(parsed, list):
        return read_modules(parsed)
    name: object = None
    path: object = None
    if isinstance(parsed, str):
        name, _, path = map(str.strip, parsed.partition("="))
    elif isinstance(parsed, Mapping):
        name, path = parsed.get("name"), parsed.get("path")
    if not (name and path and isinstance(name, str) and isinstance(path, str)):
        raise StartupError(f"--lora-modules takes {_FORMS}, got {value!r}")
    if len(name) > _MAX_NAME_LENGTH or "," in name or not name.isprintable():
        raise StartupError(
            f"--lora-modules needs names of at most {_MAX_NAME_LENGTH} printable characters "
            f"without a comma, got {name!r}"
        )
    return [LoraModule(name=name, path=path)]
