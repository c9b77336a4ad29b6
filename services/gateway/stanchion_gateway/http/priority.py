"""The header by which a client marks its request as bulk work."""

from starlette.types import ASGIApp, Receive, Scope, Send

from stanchion_gateway.dispatch.fleet import in_background

BACKGROUND_HEADER = (b"x-stanchion-priority", b"background")


class ReadPriority:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = in_background.set(BACKGROUND_HEADER in scope.get("headers", ()))
        try:
            await self._app(scope, receive, send)
        finally:
            in_background.reset(token)
