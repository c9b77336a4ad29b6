"""Renders a model's chat template as transformers does, without importing transformers."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class TemplateRefusal(Exception):
    """The template could not render these values."""


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: Mapping[str, str], mark: Callable[[str], str] = str
    ) -> None:
        """`mark` is applied to all the text that is the template's own."""
        self.source = source
        self._mark = mark
        self._special_tokens = {name: mark(text) for name, text in special_tokens.items()}

    def render(self, variables: Mapping[str, Any]) -> str:
        # Compiled here so that a broken template fails chats, and not plain completions too.
        try:
            defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
            return self._compiled.render({**defaults, **variables, **self._special_tokens})
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(str(error)) from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        tree = _ENVIRONMENT.parse(self.source)
        for text in tree.find_all(nodes.TemplateData):
            text.data = self._mark(text.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                constant.value = self._mark(constant.value)
        return _ENVIRONMENT.from_string(tree)


class _GenerationBlock(Extension):
    """`{% generation %}` marks the tokens to train on. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
