"""API keys, whose cache is whose, and CORS."""

import logging

import pytest
from pydantic import ValidationError

from stanchion_gateway.settings import GatewaySettings
from tests.gateway.api.serving import CHAT, serve

ORIGIN = "https://app.example"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded():
    with serve(api_key="first-key,second-key", allowed_origins=ORIGIN) as gateway:
        yield gateway


def salt_and_tenant(gateway, key, **fields):
    gateway.reply(CHAT, headers=bearer(key), **fields)
    return gateway.fleet.specs[0].cache_salt, gateway.fleet.tenant


def test_every_route_but_the_probes_and_the_pages_shell_needs_a_key(guarded):
    paths = guarded.http.get("/openapi.json", headers=bearer("first-key")).json()["paths"]
    tricks = ["/", "/docs", "/openapi.json", "/unknown", "/health/", "/health/%2e%2e/metrics"]
    open_paths = {
        path
        for path in [*paths, *tricks]
        for method in ("GET", "POST", "OPTIONS")
        if guarded.http.request(method, path).status_code != 401
    }
    assert open_paths == {"/", "/health", "/ready", "/live", "/ping"}


@pytest.mark.parametrize("value", ["Bearer", "Bearer first", "Basic first-key", b"Bearer \xff"])
def test_wrong_key_is_a_401(guarded, value):
    assert guarded.refusal(CHAT, 401, headers={"authorization": value})["code"] == "invalid_api_key"


def test_keys_and_salts_each_get_a_cache_of_their_own(guarded):
    first = salt_and_tenant(guarded, "first-key")
    second = salt_and_tenant(guarded, "second-key")
    salted = salt_and_tenant(guarded, "second-key", cache_salt=first[1])

    assert first == salt_and_tenant(guarded, "first-key")
    assert len({"", first[0], second[0], salted[0]}) == 4
    assert first[1] != second[1] == salted[1]
    assert "key" not in "".join(first)


def test_keys_share_a_cache_if_configured_to():
    with serve(api_key="a,b", share_prefix_cache=True) as gateway:
        assert salt_and_tenant(gateway, "a")[0] == ""
        salts = {salt_and_tenant(gateway, key, cache_salt="s")[0] for key in "ab"}
    assert len(salts) == 1
    assert "" not in salts


def test_open_server_has_no_tenant_and_no_salt(gateway):
    assert salt_and_tenant(gateway, "anything") == ("", "")


def test_prompts_and_keys_stay_out_of_the_log(guarded, caplog):
    caplog.set_level(logging.DEBUG, "stanchion_gateway")
    fields = {"messages": [{"role": "user", "content": "confidential"}], "max_tokens": 1}
    guarded.reply(CHAT, headers=bearer("first-key"), guided_choice=["confidential too"], **fields)
    assert "max_tokens" in caplog.text
    assert "confidential" not in caplog.text
    assert "first-key" not in caplog.text


def test_preflight_needs_no_key_but_an_allowed_origin(guarded, gateway):
    def allowed_origin(server, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return server.http.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert allowed_origin(guarded, ORIGIN) == ORIGIN
    assert allowed_origin(guarded, "https://other.example") is None
    assert allowed_origin(gateway, ORIGIN) is None


@pytest.mark.parametrize("value", ["a,b", " a , b,", '["a", "b"]'])
def test_keys_are_read_from_the_environment(monkeypatch, value):
    monkeypatch.setenv("STANCHION_API_KEY", value)
    assert [key.get_secret_value() for key in GatewaySettings().api_key] == ["a", "b"]


@pytest.mark.parametrize("value", ["", [""], " , ", '[""]'])
def test_blank_key_does_not_leave_the_server_open(value):
    with pytest.raises(ValidationError, match="is empty"):
        GatewaySettings(api_key=value)
