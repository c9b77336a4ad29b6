"""Fetching images, from a server of this test's own. 127.0.0.1 is listed, and localhost is not."""

import asyncio
import gzip
import logging
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError

from stanchion_gateway.pipeline.image_fetch import allowed_url, fetch_image
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.errors import RequestError
from tests.gateway.image_fleet import CAT, ImageFleet, asking, image_part

LISTED = {"allowed_media_domains": "127.0.0.1", "max_image_bytes": 2**17}


@pytest.fixture
async def host():
    requests, has_ended = [], asyncio.Event()

    async def answer(request):
        requests.append(request)
        match request.path:
            case "/redirect":
                headers = {"location": request.query["to"], "set-cookie": "visited=1"}
                return web.Response(status=302, headers=headers)
            case "/loop":
                return web.Response(status=307, headers={"location": "/loop"})
            case "/packed":
                body = gzip.compress(b"1" * int(request.query["size"]), 1)
                return web.Response(body=body, headers={"content-encoding": "gzip"})
            case "/large" | "/stalled":
                await (response := web.StreamResponse()).prepare(request)
                await response.write(b"1" * (2**18 if request.path == "/large" else 1))
                await has_ended.wait()
                return response
            case "/missing":
                return web.Response(status=404)
        return web.Response(body=CAT, content_type="text/html")

    async with RawTestServer(answer, host="127.0.0.1") as server:
        server.requests, server.url = requests, f"http://127.0.0.1:{server.port}"
        yield server
        has_ended.set()


async def fetch(url, **settings):
    return await fetch_image(url, "part", GatewaySettings(**LISTED | settings))


async def refusal(url, **settings):
    with pytest.raises(RequestError) as raised:
        await fetch(url, **settings)
    assert (raised.value.problem.status, raised.value.problem.param) == (400, "part")
    return raised.value.problem


async def test_a_signed_url_goes_as_it_is_written_and_a_typed_one_is_quoted(host):
    assert await fetch(f"{host.url}/a%2Fb%7E.png?sig=x%2F%3A%3D") == CAT
    assert await fetch(f" {host.url}/grüne katze.png\n") == CAT
    paths = ["/a%2Fb%7E.png?sig=x%2F%3A%3D", "/gr%C3%BCne%20katze.png"]
    assert [request.raw_path for request in host.requests] == paths


async def test_nothing_is_fetched_by_default_or_from_another_host(host):
    problems = [await refusal(host.url, allowed_media_domains=[])]
    for start in ("localhost", "127.0.0.1@localhost", "127.0.0.1:1@localhost", "127.0.0.1."):
        problems.append(await refusal(f"http://{start}:{host.port}/"))
    for problem in problems:
        assert problem.code == "image_url_not_allowed"
        assert "--allowed-media-domains" in problem.message
    assert not host.requests


async def test_no_other_scheme_is_read(host, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    for url in (f"file://127.0.0.1{path}", str(path), f"ws://127.0.0.1:{host.port}", "http://["):
        assert "no http, https or data URL" in (await refusal(url)).message
    problem = await refusal(f"{host.url}/redirect?to=file://127.0.0.1{path}")
    assert "redirects to no http" in problem.message
    assert len(host.requests) == 1


async def test_a_redirect_is_followed_only_to_a_listed_host_and_takes_nothing_along(host):
    url = f"http://me:sesame@127.0.0.1:{host.port}/redirect?to=http://localhost:{host.port}/cat"
    assert "redirects to a URL of the host 'localhost'" in (await refusal(url)).message
    assert [request.path for request in host.requests] == ["/redirect"]
    assert await fetch(url, allowed_media_domains="127.0.0.1,LOCALHOST") == CAT
    assert not {"Authorization", "Cookie"} & set(host.requests[-1].headers)
    there = f"http://localhost:{host.port}/redirect?to=/cat"
    assert await fetch(there, allowed_media_domains="localhost") == CAT
    assert "Cookie" not in host.requests[-1].headers


async def test_the_machines_proxy_and_passwords_are_not_used(host, tmp_path, monkeypatch):
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login me password sesame")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", host.url)
    await fetch(f"{host.url}/cat")
    assert host.requests[0].raw_path == "/cat"
    assert "Authorization" not in host.requests[0].headers


async def test_a_size_is_bounded_while_it_is_read_and_unpacked(host):
    assert await fetch(f"{host.url}/packed?size={2**17}") == b"1" * 2**17
    for path in ("/large", f"/packed?size={2**17 + 1}"):
        assert "--max-image-bytes" in (await refusal(host.url + path)).message


async def test_a_failure_gives_its_cause_and_nothing_secret(host, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "aiohttp.access")  # this test's own server
    secret = f"://me:sesame@127.0.0.1:{host.port}"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        causes = {
            f"http{secret}/missing?sesame": "status 404",
            f"http{secret}/loop?sesame": "redirects more than 3 times",
            f"https{secret}/cat?sesame": "https",
            f"http://me:sesame@127.0.0.1:{deaf.getsockname()[1]}/": "no connection",
        }
        problems = [await refusal(url) for url in causes]
    problems.append(await refusal(f"http{secret}/stalled", media_fetch_timeout=0.05))
    for problem, cause in zip(problems, [*causes.values(), "--media-fetch-timeout"], strict=True):
        assert (problem.code, cause in problem.message) == ("image_fetch_failed", True)
        assert "sesame" not in problem.message + caplog.text


async def test_fetched_images_count_against_the_limit_on_a_body(host):
    pipeline = Pipeline(ImageFleet(), GatewaySettings(**LISTED, max_body_bytes=2 * len(CAT)))

    async def plan(num_images):
        request = ChatRequest(messages=asking(*[image_part(host.url)] * num_images))
        return await pipeline.plan(request.translate(max_depth=128).task, Caller())

    assert list((await plan(2)).media.values()) == [CAT]
    with pytest.raises(RequestError, match="--max-body-bytes"):
        await plan(3)


def test_hosts_are_listed_in_any_spelling_but_only_hosts():
    settings = GatewaySettings(allowed_media_domains="Bücher.localhost, [::1]")
    for url in ("http://[::1]:8/a", "HTTPS://bücher.LOCALHOST/", "http://XN--bcher-kva.localhost"):
        assert allowed_url(url, "part", settings).raw_host.lower() in settings.allowed_media_domains
    for entry in ("http://localhost", "localhost:80", "*", "*.localhost"):
        with pytest.raises(ValidationError, match="without a scheme"):
            GatewaySettings(allowed_media_domains=entry)
