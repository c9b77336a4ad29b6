"""The settings of `stanchion bench`."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from stanchion_shared.errors import StartupError

UsualWorkload = Literal["single", "batch", "prefill", "prefix", "schema"]
WorkloadName = Literal[
    UsualWorkload, "crowd", "interference", "repeat", "edit", "keys", "chat", "chat-sampled", "long"
]


class BenchSettings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="STANCHION_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    url: Annotated[list[str], NoDecode] = Field(
        ["http://127.0.0.1:8000"],
        description="servers, each URL or NAME=URL; ratios are to the first "
        "(default: http://127.0.0.1:8000)",
    )
    api_key: SecretStr | None = Field(None, description="key to present to every server")
    workloads: Annotated[list[WorkloadName], NoDecode] = Field(
        [],
        description=f"any of {', '.join(get_args(WorkloadName))} "
        "(default: the first five, or none with --trace)",
    )
    rounds: int = Field(3, ge=1, description="measured rounds of each workload on each server")
    warmup_rounds: int = Field(1, ge=0, description="rounds to run first and leave out")
    pause: float = Field(2, ge=0, description="seconds of rest before turning to another server")
    seed: int = Field(
        default_factory=lambda: secrets.randbelow(10**6),
        description="decides the prompts (default: a new one, so that no cache has seen them)",
    )
    timeout: float = Field(600, gt=0, description="seconds of silence that fail a request")
    trace: Path | None = Field(None, description="replay this Mooncake-format trace file")
    trace_speed: float = Field(1, gt=0, description="replay this many times faster")
    trace_limit: int | None = Field(None, ge=1, description="replay only this many requests")
    json_file: Path | None = Field(None, description="write the figures here as JSON")
    chart_file: Path | None = Field(None, description="write a chart here as SVG")

    @field_validator("url", "workloads", mode="before")
    @classmethod
    def _split_at_commas(cls, given: str | list[str]) -> list[str]:
        text = given if isinstance(given, str) else ",".join(given)
        return [item.strip() for item in text.split(",") if item.strip()]

    @property
    def workload_names(self) -> list[WorkloadName]:
        if self.workloads or self.trace:
            return list(dict.fromkeys(self.workloads))
        return list(get_args(UsualWorkload))


@dataclass(frozen=True)
class Target:
    name: str
    url: str  # without /v1


def parse_targets(arguments: list[str]) -> list[Target]:
    targets = [_parse_target(argument) for argument in arguments]
    if not targets:
        raise StartupError("No server was given; name one, as in http://127.0.0.1:8000")
    for position, target in enumerate(targets):
        for earlier in targets[:position]:
            if target.url == earlier.url:
                raise StartupError(
                    f"{target.url} is given twice, and its second turn would find the first "
                    "one's prompts cached; give it once"
                )
            if target.name == earlier.name:
                raise StartupError(f"Two servers are called {target.name}; name each as NAME=URL")
    return targets


def _parse_target(argument: str) -> Target:
    name, _, url = argument.rpartition("=")
    if "@" in url:
        raise StartupError("A server's URL holds credentials; give them with --api-key instead")
    url = re.sub(r"(/v1)?/*$", "", url if "://" in url else f"http://{url}")
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable:
        raise StartupError(f"{argument!r} is no HTTP URL; write it as NAME=http://HOST:PORT")
    return Target(name or parts.netloc, url)
