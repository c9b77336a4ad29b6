"""The gateway's flags."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from stanchion_gateway.dialects.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS
from stanchion_gateway.json_input import DEFAULT_MAX_VALUES
from stanchion_shared.errors import StartupError
from stanchion_shared.settings import ServiceSettings

OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")  # of a chat template


def _vllm_api_key() -> list[SecretStr]:
    """Whoever swaps the command must not find their server open. vLLM reads it as one key."""
    return [SecretStr(key)] if (key := os.environ.get("VLLM_API_KEY")) else []


class ChatFlags(BaseModel, extra="forbid"):
    """Those of the gateway's flags that describe a model."""

    tool_call_parser: str = Field(
        "auto",
        description="how the model writes tool calls: auto works it out from the chat template; "
        "or generic, or one of vLLM's names",
    )
    reasoning_parser: str = Field(
        "auto",
        description="how the model marks its thinking: auto works it out from the chat template; "
        "or none, or one of vLLM's names",
    )
    default_chat_template_kwargs: Annotated[dict[str, Any], NoDecode] = Field(
        {}, description="the chat template's variables as a JSON object; a request's own win"
    )

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _check_parser(cls, name: str, info: ValidationInfo) -> str:
        names = TOOL_CALL_PARSERS if info.field_name == "tool_call_parser" else REASONING_PARSERS
        if (name := name or "auto") not in names:
            raise ValueError(f"can be left out, or must be one of {', '.join(names)}")
        return name

    @field_validator("default_chat_template_kwargs", mode="before")
    @classmethod
    def _read_variables(cls, given: object) -> object:
        try:
            variables = json.loads(given) if isinstance(given, str) else given
        except ValueError:
            variables = None
        if not isinstance(variables, dict):
            raise ValueError('must be a JSON object, such as {"enable_thinking": false}')
        if name := next((name for name in OWN_VARIABLES if name in variables), None):
            raise ValueError(f"cannot set {name}, which each request gives")
        return variables


class GatewaySettings(ServiceSettings, ChatFlags):
    port: int = Field(8000, ge=0, le=65535, description="port to listen on")
    uds: Path | None = Field(None, description="Unix socket to listen on, instead of a port")
    root_path: str = Field("", description="prefix under which a proxy serves the API")
    ssl_certfile: Path | None = Field(
        None, description="certificate chain in PEM, for HTTPS; reread when it changes"
    )
    ssl_keyfile: Path | None = Field(None, description="its private key, unless that file has it")
    ssl_ca_certs: Path | None = Field(None, description="authorities of clients' certificates")
    ssl_cert_reqs: int = Field(
        0, ge=0, le=2, description="a client's certificate is 0 ignored, 1 optional or 2 required"
    )
    ssl_ciphers: str | None = Field(None, description="OpenSSL's list of ciphers for TLS 1.2")
    disable_fastapi_docs: bool = Field(False, description="serve neither /docs nor /openapi.json")
    access_log: Path | None = Field(
        None, description="file that gets a line of JSON for each request; - is standard output"
    )
    expected_models: Annotated[list[str], NoDecode] = Field(
        [], description="models whose requests wait for a successor when their workers are stopped"
    )
    await_models: Annotated[list[str], NoDecode] = Field(
        [], description="models that must have loaded before the gateway is first healthy"
    )
    queue_timeout: float = Field(120, ge=0, description="seconds a request may wait for a worker")
    gather_metrics: bool = Field(
        False, description="add the other services' metrics, fetched over NATS, to /metrics"
    )

    api_key: Annotated[list[SecretStr], NoDecode] = Field(
        default_factory=_vllm_api_key,
        description="keys that clients must present, comma-separated; without any, the one in "
        "VLLM_API_KEY, or else the API is open",
    )
    keys_file: Path | None = Field(
        None, description="YAML file of named keys and their limits; reread when it changes"
    )
    admin_key: Annotated[list[SecretStr], NoDecode] = Field(
        [], description="keys that may also load and unload models, and see all keys' usage"
    )
    share_prefix_cache: bool = Field(
        False, description="let different API keys reuse each other's cached prefixes"
    )
    allowed_hosts: Annotated[list[str], NoDecode] = Field(
        [],
        description="names besides localhost by which the API may be called, such as a proxy's; "
        "* allows all, as does by default a server that has keys or listens beyond loopback",
    )
    allowed_origins: Annotated[list[str], NoDecode] = Field(
        [], description="origins whose web pages may call the API (CORS); * allows all"
    )
    allowed_methods: Annotated[list[str], NoDecode] = Field(
        ["*"], description="HTTP methods that those pages may use"
    )
    allowed_headers: Annotated[list[str], NoDecode] = Field(
        ["*"], description="headers that those pages may send"
    )
    allow_credentials: bool = Field(False, description="let those pages send cookies")

    max_body_bytes: int = Field(64 * 2**20, ge=1, description="largest request body")
    max_json_depth: int = Field(128, ge=8, le=200, description="deepest nesting in a request body")
    max_json_values: int = Field(
        DEFAULT_MAX_VALUES, ge=1, description="most values, such as token ids, in a request body"
    )
    max_n: int = Field(128, ge=1, description="most choices for one prompt")
    max_prompts: int = Field(4096, ge=1, description="most prompts in a request, times its n")
    max_stop_strings: int = Field(256, ge=0, description="most stop strings in a request")
    max_stop_length: int = Field(1024, ge=1, description="most characters in a stop string")
    max_logprobs: int = Field(20, ge=0, description="most alternatives reported for each token")
    max_tools: int = Field(512, ge=0, description="most tools in a request")

    allowed_media_domains: Annotated[list[str], NoDecode] = Field(
        [], description="hosts from which images may be fetched; by default only data URLs work"
    )
    media_fetch_timeout: float = Field(10, gt=0, description="seconds that such a fetch may take")
    max_image_bytes: int = Field(32 * 2**20, ge=1, description="largest image file")
    max_audio_bytes: int = Field(2**30, ge=1, description="largest audio file")
    max_audio_seconds: int = Field(4 * 3600, ge=1, description="longest audio in one request")

    chat_flags_by_model: Annotated[dict[str, ChatFlags], NoDecode] = Field(
        {},
        description="JSON that gives models parsers and template variables of their own, such as "
        '{"NAME": {"tool_call_parser": "hermes"}}',
    )
    enable_auto_tool_choice: bool = Field(
        True, description="let the model decide whether to call a tool"
    )

    seed: int | None = Field(
        None,
        ge=-(2**63),
        lt=2**63,
        description="gives requests without a seed the same answers in every run",
    )
    enable_force_include_usage: bool = Field(
        False, description="report usage in every chunk of a stream, even unasked"
    )
    return_tokens_as_token_ids: bool = Field(
        False, description="name tokens in logprobs as token_id:N, unless a request says otherwise"
    )

    data_dir: Path | None = Field(
        None,
        description="where files, batches and stored responses are kept without NATS "
        "(default: ~/.local/share/stanchion/port-PORT)",
    )
    max_file_bytes: int = Field(200 * 2**20, ge=1, description="largest uploaded file")
    max_stored_bytes: int = Field(
        4 * 2**30, ge=1, description="most that one key may keep in files, results and responses"
    )
    file_ttl: int = Field(
        30 * 86400, ge=1, description="seconds that files, results and stored responses are kept"
    )
    max_batch_lines: int = Field(50_000, ge=1, description="most requests in an uploaded batch")
    batch_window: int = Field(256, ge=1, description="requests of one batch in progress at a time")

    max_recent_response_bytes: int = Field(
        128 * 2**20, ge=0, description="memory for one key's responses that are not stored"
    )
    recent_response_ttl: int = Field(
        3600, ge=1, description="seconds that such a response is kept after its last use"
    )

    @property
    def has_keys(self) -> bool:
        """Whether the API is closed to those without one. An admin's key alone leaves it open."""
        return bool(self.api_key or self.keys_file)

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise StartupError(f"--{name.replace('_', '-')} needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, or no client could pass")
        return self

    @field_validator("root_path")
    @classmethod
    def _tidy_root_path(cls, path: str) -> str:
        if not re.fullmatch(r"[\w.~/@:+-]*", path, re.ASCII) or "//" in path:
            raise ValueError("must be a path such as /llm, without a host or a query")
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("allowed_media_domains")
    @classmethod
    def _tidy_hosts(cls, hosts: list[str]) -> list[str]:
        """As a URL's host is sent: in ASCII and lower case, and without brackets."""
        tidy = [host.strip("[]").encode("idna").decode().lower() for host in hosts]
        if not all(re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]*", host) for host in tidy):
            raise ValueError(
                "must be hosts such as images.example.com, without a scheme, port or *"
            )
        return tidy

    @field_validator("chat_flags_by_model", mode="before")
    @classmethod
    def _read_json(cls, given: object) -> object:
        return json.loads(given) if isinstance(given, str) else given

    @field_validator(
        "api_key",
        "admin_key",
        "expected_models",
        "await_models",
        "allowed_hosts",
        "allowed_origins",
        "allowed_methods",
        "allowed_headers",
        "allowed_media_domains",
        mode="before",
    )
    @classmethod
    def _split(cls, given: object) -> object:
        """Takes a repeated flag, a comma-separated value, or a JSON list as vLLM does."""
        values = given if isinstance(given, list | tuple) else [given]
        items: list[object] = []
        for value in values:
            if not isinstance(value, str):
                items.append(value)
            elif value.lstrip().startswith("["):
                items += filter(None, json.loads(value))
            else:
                items += filter(None, map(str.strip, value.split(",")))
        if values and not items:  # an unset shell variable must not switch the keys off
            raise ValueError("is empty; give a value, or leave the setting out")
        return items
