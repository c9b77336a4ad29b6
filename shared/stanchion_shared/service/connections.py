"""Opens the bus and the hints that the settings name. Only then is a client's library loaded."""

import ssl

from stanchion_shared.bus import Bus, EmbeddedBus
from stanchion_shared.errors import StartupError
from stanchion_shared.hints import Hints, MemoryHints
from stanchion_shared.process.imports import hidden
from stanchion_shared.settings import ServiceSettings


def open_bus(settings: ServiceSettings) -> Bus:
    if settings.nats_url is None:
        return EmbeddedBus()
    with hidden(["aiohttp"]):  # nats-py wants it for WebSockets, at 0.15 s and 9 MB a service
        from stanchion_shared.bus.nats import NatsBus

    urls = settings.nats_url.get_secret_value()
    return NatsBus(urls, _tls_context(settings) if "tls://" in urls else None)


def open_hints(settings: ServiceSettings) -> Hints:
    if settings.redis_url is None:
        return MemoryHints()
    from stanchion_shared.hints.redis import RedisHints

    url = settings.redis_url.get_secret_value()
    if url.startswith("rediss:"):
        _tls_context(settings)  # redis-py would find a bad file only when it first connects
    files = {
        "ssl_ca_certs": settings.tls_ca_file,
        "ssl_certfile": settings.tls_cert_file,
        "ssl_keyfile": settings.tls_key_file,
    }
    return RedisHints(url, **{name: str(path) for name, path in files.items() if path})


def _tls_context(settings: ServiceSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca_file)
        if settings.tls_cert_file:
            context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file)
    except OSError as error:
        raise StartupError(
            f"Cannot load --tls-ca-file, --tls-cert-file or --tls-key-file: {error}"
        ) from None
    return context
