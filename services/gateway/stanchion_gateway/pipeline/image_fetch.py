"""Fetches an image from a host that the operator has listed.

An error quotes only a URL's host, since the rest may hold a password or a signature.
"""

import asyncio
import re

import aiohttp
from yarl import URL

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared import __version__
from stanchion_shared.errors import RequestError

_MAX_REDIRECTS = 3
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_URL_CHARACTERS = 2**14
_HEADERS = {"User-Agent": f"stanchion/{__version__}", "Accept-Encoding": "identity"}
_SEND_DATA = "send the image as a data URL (data:image/png;base64,...)"


def image_too_large(param: str, max_bytes: int) -> RequestError:
    complaint = f"is larger than --max-image-bytes, {max_bytes}; scale the image down"
    return bad_field(param, complaint, code="limit_exceeded")


def allowed_url(text: str, param: str, settings: GatewaySettings, base: URL | None = None) -> URL:
    """As the client that connects has parsed it. `base` is the URL that redirected to it."""
    verb = "redirects to" if base else "has"
    try:
        # One that needs no quoting goes as it is written, since a signature covers its spelling.
        text = text.strip() if len(text) <= _MAX_URL_CHARACTERS else ""
        url = URL(text, encoded=re.fullmatch("[!-~]+", text) is not None)
        url = base.join(url) if base else url
        host = (url.raw_host or "").lower() if url.scheme in ("http", "https") and url.port else ""
    except ValueError:
        host = ""
    if not host:
        raise bad_field(param, f"{verb} no http, https or data URL; {_SEND_DATA}")
    if host not in settings.allowed_media_domains:
        cause = "is not among" if settings.allowed_media_domains else "is fetched only if it is in"
        complaint = (
            f"{verb} a URL of the host {host[:100]!r}, which {cause} the server's "
            f"--allowed-media-domains; have it listed, or {_SEND_DATA}"
        )
        raise bad_field(param, complaint, code="image_url_not_allowed")
    return url


async def fetch_image(text: str, param: str, settings: GatewaySettings) -> bytes:
    url, timeout_s = allowed_url(text, param, settings), settings.media_fetch_timeout

    def failed(cause: str) -> RequestError:
        # Not a 5xx, which a batch would try again without end.
        complaint = f"could not be fetched from {url.raw_host}: {cause}"
        return bad_field(param, complaint, code="image_fetch_failed")

    # A session of its own, so that nothing passes from one request to another.
    session = aiohttp.ClientSession(
        headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), timeout=aiohttp.ClientTimeout()
    )
    try:
        async with session, asyncio.timeout(timeout_s):
            for _ in range(_MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status == 200:
                        return await _read(response, param, settings.max_image_bytes)
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        raise failed(f"it answered with the status {response.status}")
                    url = allowed_url(response.headers["Location"], param, settings, url)
    except TimeoutError:
        raise failed(f"it took more than --media-fetch-timeout, {timeout_s:g} s") from None
    except aiohttp.ClientSSLError:
        raise failed("it has no valid certificate, or does not speak https") from None
    except aiohttp.ClientConnectorError:
        raise failed("no connection could be made") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise failed(f"the exchange broke off ({type(error).__name__})") from None
    raise failed(f"it redirects more than {_MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, param: str, max_bytes: int) -> bytes:
    if (response.content_length or 0) > max_bytes:
        raise image_too_large(param, max_bytes)
    data = bytearray()
    async for piece in response.content.iter_any():  # decompressed, a bounded piece at a time
        data += piece
        if len(data) > max_bytes:
            raise image_too_large(param, max_bytes)
    return bytes(data)
