"""The bus over core NATS."""

import asyncio
import contextlib
import logging
import ssl
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from stanchion_shared.bus.base import Bus, Receiver
from stanchion_shared.bus.parts import Joiner, split
from stanchion_shared.errors import StartupError
from stanchion_shared.telemetry.tracing import Headers

log = logging.getLogger(__name__)

# The server counts headers toward its limit, and hangs up on a client that exceeds it.
_HEADER_ROOM = 1024
_MAX_OUTBOX_MESSAGES = 100_000
_RETRY_S = 0.25


@dataclass(eq=False)
class _Listener:
    subject: str
    receiver: Receiver
    joiner: Joiner = field(default_factory=Joiner)
    is_active: bool = True

    async def on_message(self, message: Msg) -> None:
        if self.is_active and (payload := self.joiner.add(message.data)) is not None:
            self.receiver(payload, message.headers)


class NatsBus(Bus):
    """Connects in the background and reconnects without limit.

    What is published while the connection is down is dropped: by the time it could be sent it
    would be stale, and every service already copes with a lost message.
    """

    def __init__(self, urls: str, tls: ssl.SSLContext | None = None) -> None:
        super().__init__()
        self._options = _connection_options(urls)
        self._options.update(tls=tls, reconnect_time_wait=_RETRY_S)
        self._client = Client()
        self._listeners: list[_Listener] = []
        self._outbox: deque[tuple[str, bytes, Headers]] = deque(maxlen=_MAX_OUTBOX_MESSAGES)
        self._has_work = asyncio.Event()
        self._is_closing = False
        self.last_error = ""
        self._task = asyncio.create_task(self._run())

    @property
    def is_connected(self) -> bool:
        return self._client.is_connected

    @property
    def client(self) -> Client:
        """For JetStream. Do not keep it: a client that has given up is replaced."""
        return self._client

    def _send(self, subject: str, payload: bytes, headers: Headers = None) -> None:
        if self.is_connected:
            self._outbox.append((subject, payload, headers))
            self._has_work.set()

    def _listen(self, subject: str, receiver: Receiver) -> Callable[[], None]:
        listener = _Listener(subject, receiver)
        self._listeners.append(listener)
        self._has_work.set()

        def cancel() -> None:
            listener.is_active = False
            self._listeners.remove(listener)
            self._has_work.set()

        return cancel

    async def close(self) -> None:
        self._is_closing = True
        self._has_work.set()
        if self.is_connected:
            await asyncio.wait([self._task], timeout=2)
        # nats-py swallows a cancellation that arrives at the wrong moment.
        while not self._task.done():
            self._task.cancel()
            await asyncio.wait([self._task], timeout=0.1)

    async def _run(self) -> None:
        while not self._is_closing:
            self._client = Client()
            try:
                await self._client.connect(
                    **self._options,
                    max_reconnect_attempts=-1,
                    ping_interval=2,
                    max_outstanding_pings=3,
                    error_cb=self._on_error,
                    reconnected_cb=self._on_connected,
                    closed_cb=self._on_closed,
                )
                await self._on_connected()
                await self._pump()
            except (nats.errors.Error, OSError) as error:
                await self._on_error(error)
                await asyncio.sleep(_RETRY_S)
            finally:
                with contextlib.suppress(Exception):
                    await asyncio.wait_for(self._client.close(), 1)

    async def _pump(self) -> None:
        """Returns when the client has given up for good, which some server errors cause."""
        client = self._client
        subscriptions: dict[_Listener, Subscription] = {}
        while not client.is_closed:
            self._has_work.clear()
            for listener in [each for each in subscriptions if not each.is_active]:
                await subscriptions.pop(listener).unsubscribe()
            for listener in [each for each in self._listeners if each not in subscriptions]:
                subscriptions[listener] = await client.subscribe(
                    listener.subject, cb=listener.on_message
                )
            # Only what was queued by now: a later question may need a later subscription.
            queued = [self._outbox.popleft() for _ in range(len(self._outbox))]
            for subject, payload, headers in queued:
                if client.is_connected:
                    for part in split(payload, client.max_payload - _HEADER_ROOM):
                        await client.publish(subject, part, headers=headers)
            if self._is_closing and not self._outbox:
                await client.flush(timeout=1)
                return
            await self._has_work.wait()

    async def _on_connected(self) -> None:
        self.last_error = ""
        log.info("Connected to NATS")

    async def _on_closed(self) -> None:
        self._has_work.set()

    async def _on_error(self, error: Exception) -> None:
        description = str(error) or type(error).__name__
        if description != self.last_error:
            self.last_error = description
            log.warning("NATS: %s; trying again until it works", description)


def _connection_options(urls: str) -> dict[str, Any]:
    """Takes the credentials out of the addresses: nats-py would not undo their escapes."""
    options: dict[str, Any] = {"servers": []}
    for url in urls.split(","):
        try:
            parts = urlsplit(url.strip())
            port = parts.port or 4222
        except ValueError:
            parts = None
        if parts is None or parts.scheme not in ("nats", "tls") or not parts.hostname:
            raise StartupError("--nats-url must look like nats://HOST:4222 or tls://HOST:4222")
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        options["servers"].append(f"{parts.scheme}://{host}:{port}")
        if parts.password is not None:
            options.update(user=unquote(parts.username or ""), password=unquote(parts.password))
        elif parts.username:
            options["token"] = unquote(parts.username)
    return options
