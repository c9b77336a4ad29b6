"""An adapter is found in a folder or on the hub, by a name that every worker understands."""

import pytest

from stanchion_shared.errors import RequestError
from stanchion_worker.checkpoint.adapter_files import locate_adapter
from tests.worker.checkpoint.fake_hub import MODEL, fake_hub

FILES = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"first"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with fake_hub(tmp_path / "cache", monkeypatch) as server:
        yield server


def test_a_folder_is_named_by_its_absolute_path(tmp_path, monkeypatch):
    (folder := tmp_path / "tuned").mkdir()
    monkeypatch.chdir(tmp_path)
    assert locate_adapter("tuned/", None, None) == (folder, str(folder), None)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "must be a folder"),
        ("a\0b", "must be a folder"),
        ("./absent", "no folder ./absent"),
        (__file__, "is a file"),
        ("/" + "long" * 100, "cannot look for"),
        ("not a/hub/name", "no such folder"),
    ],
    ids=range(6),
)
def test_a_source_that_is_neither_is_refused(hub, source, reason):
    with pytest.raises(RequestError, match=reason):
        locate_adapter(source, None, None)
    assert not hub.requests


def test_only_the_two_files_are_fetched(hub):
    hub.publish(FILES | {"adapter_model.bin": b"", "optimizer.pt": b"", "old/config.json": b""})
    folder, source, commit = locate_adapter(MODEL, None, None)
    assert (source, commit) == (MODEL, max(hub.commits))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES


def test_a_commit_stays_what_it_was_and_needs_no_hub_once_it_is_cached(hub):
    hub.publish(FILES)
    first = locate_adapter(MODEL, None, None)
    hub.publish(FILES | {"adapter_model.safetensors": b"second"})
    second = locate_adapter(MODEL, None, None)
    assert (second[0] / "adapter_model.safetensors").read_bytes() == b"second"
    hub.requests.clear()
    assert locate_adapter(MODEL, first[2], None) == first
    assert not hub.requests
    hub.is_down = True
    assert locate_adapter(MODEL, None, None) == second


def test_a_repository_without_an_adapter_is_refused_before_any_download(hub):
    hub.publish({"config.json": b"{}", "model.safetensors": b""})
    with pytest.raises(RequestError, match=r"has no adapter_config\.json"):
        locate_adapter(MODEL, None, None)
    hub.is_down = True
    with pytest.raises(RequestError, match=f"cannot get the adapter {MODEL}"):
        locate_adapter(MODEL, None, None)
    assert not [request for request in hub.requests if "resolve" in request]
