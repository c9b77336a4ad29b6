"""Observes every request that carries work."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stanchion_gateway.pipeline.observation import Observer


def observed(app: ASGIApp, observer: Observer) -> ASGIApp:
    """Wraps the whole app, so that it also sees a refused key and a crash."""

    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] == "/ping":
            return await app(scope, receive, send)

        async def watch(message: Message) -> None:
            if message["type"] == "http.response.start":
                seen.status = message["status"]
            elif not message.get("more_body"):
                seen.is_complete = True
            await send(message)

        with observer.observe(scope["path"], Headers(scope=scope)) as seen:
            return await app(scope, receive, watch)

    return observe
