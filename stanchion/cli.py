"""The `stanchion` command."""

import argparse
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn

import uvloop
from pydantic_settings import BaseSettings

from stanchion import __version__, commands, flags
from stanchion.bench.settings import BenchSettings
from stanchion.settings import ServeSettings
from stanchion.supervisor import EXIT_MISCONFIGURED, supervise
from stanchion_gateway.settings import GatewaySettings
from stanchion_grammar.settings import GrammarSettings
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.children import follow_parent
from stanchion_shared.errors import StartupError
from stanchion_shared.logs import configure_logging
from stanchion_shared.settings import ServiceSettings
from stanchion_worker.settings import WorkerSettings


@dataclass(frozen=True)
class _Command:
    summary: str
    settings_class: type[BaseSettings]
    run: Callable[[Any], Coroutine[Any, Any, None]]


_COMMANDS = {
    "serve": _Command(
        "serve a model, with everything on this machine", ServeSettings, commands.serve
    ),
    "gateway": _Command("run the HTTP API", GatewaySettings, commands.gateway),
    "scheduler": _Command("run the queue and placement", SchedulerSettings, commands.scheduler),
    "worker": _Command("run a model", WorkerSettings, commands.worker),
    "grammar": _Command("run the schema compiler", GrammarSettings, commands.grammar),
    "bench": _Command("measure OpenAI-compatible servers", BenchSettings, commands.bench),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartupError(f"{message}; see `{self.prog} --help`")


def main() -> None:
    follow_parent()
    try:
        _run(flags.normalise(sys.argv[1:]))
    except StartupError as error:
        print("stanchion:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(EXIT_MISCONFIGURED)
    except KeyboardInterrupt:
        sys.exit(130)


def parse(arguments: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns the command's name, and the settings that were given as flags."""
    parser = _Parser(prog="stanchion", description="An OpenAI-compatible LLM server that stays up.")
    parser.add_argument("--version", action="version", version=f"stanchion {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            epilog="Every flag is also a variable: --nats-url is STANCHION_NATS_URL.",
        )
        if issubclass(command.settings_class, WorkerSettings):
            subparser.add_argument("MODEL", nargs="?", help="the same as --model")
        if command.settings_class is BenchSettings:
            subparser.add_argument(
                "url",
                nargs="*",
                action="extend",
                default=argparse.SUPPRESS,
                metavar="[NAME=]URL",
                help="the same as --url",
            )
        flags.add_flags(subparser, command.settings_class)
    given = vars(parser.parse_args(arguments))
    if (model := given.pop("MODEL", None)) is not None and given.setdefault(
        "model", model
    ) != model:
        raise StartupError(f"Two models were given, {model} and {given['model']}; name one")
    return given.pop("command"), given


def _run(arguments: list[str]) -> None:
    name, given = parse(arguments)
    command = _COMMANDS[name]
    settings = flags.read_settings(command.settings_class, given)
    if isinstance(settings, ServiceSettings):
        configure_logging(settings.log_level, name)
    if isinstance(settings, ServeSettings) and settings.nats_url is not None:
        uvloop.run(supervise(settings, flags.as_variables(given)))
    else:
        uvloop.run(command.run(settings))
