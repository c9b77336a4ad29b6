"""The default of `--max-num-batched-tokens` follows the device that is found."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from stanchion_worker.backends import builtin
from stanchion_worker.boot.generator import with_device
from stanchion_worker.settings import WorkerSettings


@pytest.mark.parametrize(
    ("found", "flags", "expected"),
    [
        ("cpu", {}, 512),
        ("cuda", {}, 2048),
        ("npu", {}, 2048),
        ("cuda", {"device": "cpu"}, 512),
        ("cuda", {"backend": "cpu"}, 512),
        ("cuda", {"backend": "portable"}, 512),
        ("cuda", {"max_num_batched_tokens": 512}, 512),
    ],
)
def test_steps_are_larger_on_an_accelerators_own_backend(monkeypatch, found, flags, expected):
    monkeypatch.setattr(builtin, "find_device", lambda _: SimpleNamespace(type=found))
    settings = WorkerSettings.model_validate_json(WorkerSettings(model="m", **flags).for_child())
    assert with_device(settings).runner_options(Path()).max_step_tokens == expected
