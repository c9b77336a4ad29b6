"""Settings that every service has. Each field is a flag and a `STANCHION_` variable."""

from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STANCHION_", env_ignore_empty=True, frozen=True)

    nats_url: SecretStr | None = Field(
        None, description="nats:// or tls:// address, with user:password@ or token@ if needed"
    )
    redis_url: SecretStr | None = Field(
        None, description="redis:// or rediss:// address, with user:password@ if needed"
    )
    tls_ca_file: Path | None = Field(
        None, description="authority that signed the certificates of NATS and Redis"
    )
    tls_cert_file: Path | None = Field(None, description="client certificate for NATS and Redis")
    tls_key_file: Path | None = Field(None, description="the client certificate's key")
    host: str = Field("127.0.0.1", description="address to listen on")
    probe_port: int = Field(
        0,
        ge=0,
        le=65535,
        description="keyless port for probes and metrics; 0 picks one, or none on a gateway",
    )
    drain_timeout: float = Field(
        120, ge=0, description="seconds that work in hand may take after SIGTERM"
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="the least severe messages to log"
    )
    log_format: Literal["text", "json"] = Field("text", description="how log lines are written")
