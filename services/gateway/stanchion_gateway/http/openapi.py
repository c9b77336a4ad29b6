"""/openapi.json. FastAPI cannot describe request bodies, since the routes read their own."""

from functools import cache

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.http.access import key_of
from stanchion_gateway.http.body import json_response
from stanchion_gateway.http.examples import EXAMPLES, OTHER_EXAMPLES, for_models
from stanchion_gateway.keys.keyring import ANYONE, Keyring
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.registry import BY_PATH
from stanchion_gateway.protocols.transcription.form import FORMS
from stanchion_shared.wire.cards import Card

_JSON = "application/json"
_FORM = "multipart/form-data"
_FILE = {"type": "string", "format": "binary"}
_SCHEMES = {"key": {"type": "http", "scheme": "bearer"}}
_UPLOAD = {
    "type": "object",
    "properties": {
        "file": _FILE,
        "purpose": {"type": "string", "enum": ["batch", "vision", "user_data"], "default": "batch"},
    },
    "required": ["file", "purpose"],
}


@cache
def takes(*shapes: type[BaseModel]) -> Json:
    """A route's `openapi_extra`. `add_description` must follow."""
    options = [s.model_json_schema(ref_template="#/components/schemas/{model}") for s in shapes]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    return {"requestBody": _body(_JSON, schema)}


def takes_audio(shape: type[BaseModel]) -> Json:
    """Likewise, for a form with a file. /docs would fill in any field that has no default."""
    fields = shape.model_json_schema()["properties"]
    for field in fields.values():
        field.update(field.pop("anyOf", [{}])[0])
        if field.get("default") is None:
            field["default"] = ""
    schema = {"type": "object", "properties": {"file": _FILE, **fields}, "required": ["file"]}
    return {"requestBody": _body(_FORM, schema)}


def add_description(app: FastAPI, fleet: GatewayService, keyring: Keyring) -> None:
    """The document is made when it is first asked for, since that would slow every start.

    Its examples are made each time, for the models that the caller may use.
    """
    document = cache(lambda: _completed(app.openapi()))

    @app.get("/openapi.json", include_in_schema=False)
    async def description(http: Request) -> Response:
        key = key_of(http)
        is_let_in = keyring.is_open or key is not ANYONE
        described = _with_examples(document(), fleet.cards(key.models) if is_let_in else None)
        if keyring.has_admin or not keyring.is_open:
            described["security"] = [{"key": []}]
            described["components"] = described["components"] | {"securitySchemes": _SCHEMES}
        described["x-needs-key"] = not is_let_in
        if root_path := http.scope.get("root_path"):
            described["servers"] = [{"url": root_path}]
        return json_response(described, headers={"cache-control": "no-store"})


def _body(media_type: str, schema: Json, **more: Json) -> Json:
    return {"required": True, "content": {media_type: {"schema": schema, **more}}}


def _completed(document: Json) -> Json:
    """Moves the bodies' shared definitions to where their references point, and adds the rest."""
    components = document.setdefault("components", {})
    for path, methods in document["paths"].items():
        if content := methods.get("post", {}).get("requestBody", {}).get("content", {}).get(_JSON):
            for option in content["schema"].get("anyOf", [content["schema"]]):
                components.setdefault("schemas", {}).update(option.pop("$defs", {}))
            if path in OTHER_EXAMPLES:
                content["example"] = OTHER_EXAMPLES[path]
    document["paths"]["/v1/files"]["post"]["requestBody"] = _body(_FORM, _UPLOAD)
    return document


def _with_defaults(schema: Json, values: Json) -> Json:
    """/docs fills in a form from its defaults, and not from its examples."""
    fields = schema["properties"]
    filled = {name: fields[name] | {"default": value} for name, value in values.items()}
    return schema | {"properties": fields | filled}


def _with_examples(document: Json, cards: list[Card] | None) -> Json:
    paths = dict(document["paths"])
    names = {path: endpoint.name for path, endpoint in BY_PATH.items()}
    for path, name in (names | {path: form.work for path, form in FORMS.items()}).items():
        operation = paths[path]["post"]
        [(media_type, content)] = operation["requestBody"]["content"].items()
        schema, examples = content["schema"], for_models(EXAMPLES[name], cards)
        if media_type == _FORM:
            schema = _with_defaults(schema, next(iter(examples.values()))["value"])
        body = _body(media_type, schema, examples=examples)
        paths[path] = paths[path] | {"post": operation | {"requestBody": body}}
    return document | {"paths": paths}
