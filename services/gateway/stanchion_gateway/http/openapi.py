"""Describes request bodies for /docs. FastAPI cannot, since the routes read their own."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel


@cache
def takes(*shapes: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`. `describe_bodies` must follow."""
    options = [s.model_json_schema(ref_template="#/components/schemas/{model}") for s in shapes]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def describe_bodies(app: FastAPI, *, has_keys: bool) -> None:
    """When the document is first asked for: making it would slow every start."""
    generate = app.openapi
    app.openapi = cache(lambda: _completed(generate(), has_keys))  # type: ignore[method-assign]


def _completed(document: dict[str, Any], has_keys: bool) -> dict[str, Any]:
    """Moves the bodies' shared definitions to where their references point."""
    components = document.setdefault("components", {})
    for path in document["paths"].values():
        if body := path.get("post", {}).get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            for option in schema.get("anyOf", [schema]):
                components.setdefault("schemas", {}).update(option.pop("$defs", {}))
    if has_keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
    return document
