from functools import partial
from types import SimpleNamespace

import httpx
import pytest

from stanchion_shared.service.metrics_page import render_local
from stanchion_shared.service.probes import Probes


@pytest.mark.parametrize(
    ("state", "missing", "failing"),
    [
        ("ready", [], {}),
        ("ready", ["a bus"], {"/health": ["a bus"]}),
        ("loading", ["a model"], {"/health": ["a model"], "/ready": ["the worker is loading"]}),
    ],
)
async def test_each_probe_fails_only_for_its_own_cause_and_names_it(state, missing, failing):
    subject = SimpleNamespace(state=state, missing=lambda: missing)
    app = Probes("worker", subject, partial(render_local, [])).app()
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://app"
    ) as client:
        for path in ("/health", "/ready", "/live", "/metrics"):
            response = await client.get(path)
            assert response.status_code == (503 if path in failing else 200)
            assert response.is_success or response.json()["missing"] == failing[path]
