"""Requests made up from the gateway's own description, valid and not, never get a 5xx."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

from tests.gateway.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, parse_events


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize(
    "path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, "/tokenize", "/detokenize"]
)
@pytest.mark.slow
def test_no_server_error(storing, path, mode):
    gateway = storing
    description = schemathesis.openapi.from_dict(gateway.http.get("/openapi.json").json())

    @settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(description[path]["POST"].as_strategy(generation_mode=mode))
    def run(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # or nearly every request would end at a 404
        response = case.call(base_url=gateway.url, timeout=30)
        assert response.status_code < 500
        assert not any("error" in event for event in parse_events(response.text))

    run()
