"""The bus's subjects. Only ids that a service made for itself go into one, never users' text."""

import secrets

from stanchion_shared.wire.messages import Role

_PREFIX = "stanchion.v1"


def new_id() -> str:
    return secrets.token_hex(8)


def inbox(service_id: str) -> str:
    return f"{_PREFIX}.inbox.{service_id}"


def everyone(role: Role) -> str:
    """Reaches every replica of one service."""
    return f"{_PREFIX}.all.{role}"


def heartbeats(role: Role) -> str:
    return f"{_PREFIX}.heartbeat.{role}"


def metrics(service_id: str) -> str:
    return f"{inbox(service_id)}.metrics"
