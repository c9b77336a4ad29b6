"""API keys. A route is guarded unless it is listed here."""

import hashlib
import hmac
from collections.abc import Sequence

from pydantic import SecretStr
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from stanchion_gateway.http.errors import error_response
from stanchion_shared.errors import Problem

# The page at `/` is a static shell, which asks for a key to fetch what it shows.
OPEN_PATHS = frozenset({"/", "/health", "/ready", "/live", "/ping"})
_TENANT = "stanchion.tenant"
_UNAUTHORIZED = Problem(
    401,
    "invalid_api_key",
    "The API key is missing or wrong; send one of this server's as 'Authorization: Bearer KEY' "
    "or 'x-api-key: KEY'.",
)


def tenant_of(http: HTTPConnection) -> str:
    """An opaque name for the request's key. Empty if the server has no keys."""
    return str(http.scope.get(_TENANT, ""))


def tenants_of(keys: Sequence[SecretStr]) -> set[str]:
    """All that `tenant_of` can return on a server with these keys."""
    return {_tenant(key.get_secret_value().encode()) for key in keys} or {""}


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: Sequence[SecretStr]) -> None:
        self._app = app
        self._tenants = tenants_of(keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_PATHS:
            tenant = next(filter(self._is_known, map(_tenant, _presented_keys(scope))), None)
            if tenant is None:
                refusal = error_response(scope, _UNAUTHORIZED, {"www-authenticate": "Bearer"})
                return await refusal(scope, receive, send)
            scope[_TENANT] = tenant
        return await self._app(scope, receive, send)

    def _is_known(self, tenant: str) -> bool:
        """Digests have one length and all are compared, so the time taken reveals nothing."""
        return sum(hmac.compare_digest(tenant, known) for known in self._tenants) > 0


def _presented_keys(scope: Scope) -> list[bytes]:
    """Anthropic's clients may send both, one of them meant for another server."""
    headers: dict[bytes, bytes] = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
    return [key.strip() for key in keys]


def _tenant(key: bytes) -> str:
    return hashlib.sha256(b"stanchion tenant\0" + key).hexdigest()[:32]
