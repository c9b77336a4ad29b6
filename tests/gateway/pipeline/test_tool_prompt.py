"""Each family's dialect is detected, and its template is given tools and history as it needs."""

import pytest

from stanchion_gateway.dialects import deepseek, hermes, llama3, mistral
from stanchion_gateway.dialects.registry import choose_dialect
from stanchion_gateway.pipeline.tool_prompt import add_tools, probe_template
from stanchion_gateway.text.chat_template import ChatTemplate
from tests.gateway.tool_templates import TEMPLATES

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The forecast."}}]
DIALECTS = {
    "generic": hermes.HERMES,
    "hermes": hermes.HERMES,
    "llama3": llama3.LLAMA3,
    "mistral": mistral.MISTRAL,
    "mistral_spaced": mistral.MISTRAL_SPACED,
    "mistral_args": mistral.MISTRAL_ARGS,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "deepseek_v31": deepseek.DEEPSEEK_V31,
}


def history(*arguments):
    calls = [
        {"id": f"call_{i}", "type": "function", "function": {"name": "weather", "arguments": text}}
        for i, text in enumerate(arguments)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *(
            {"role": "tool", "content": f"{c['id']} says no", "tool_call_id": c["id"]}
            for c in calls
        ),
    ]


def render(family, messages):
    template = ChatTemplate(TEMPLATES[family], {})
    support = probe_template(template)
    messages, tools = add_tools(
        messages, TOOLS, DIALECTS[family], support, json_format=None, max_depth=8
    )
    return template.render({"messages": messages, "tools": tools})


@pytest.mark.parametrize("family", DIALECTS)
def test_dialect_is_detected(family):
    assert choose_dialect("auto", TEMPLATES[family]) is DIALECTS[family]


def test_flag_overrides_detection():
    assert choose_dialect("mistral", TEMPLATES["hermes"]) is mistral.MISTRAL


@pytest.mark.parametrize("family", DIALECTS)
def test_history_shows_a_call_as_the_model_would_write_it(family):
    prompt = render(family, history('{"city": "東京"}'))

    assert DIALECTS[family].calls.render([("weather", '{"city": "東京"}')]) in prompt
    assert prompt.count("The forecast.") == prompt.count("Be brief.") == 1
    assert "call_0 says no" in prompt


@pytest.mark.parametrize("family", DIALECTS)
def test_parallel_empty_and_truncated_calls_in_the_history_are_rendered(family):
    prompt = render(family, history("", '{"city": "Os'))
    assert all(text in prompt for text in ("{}", "Os", "call_0 says no", "call_1 says no"))


def test_generic_format_keeps_turns_alternating():
    prompt = render("generic", [*history("{}", "{}"), {"role": "user", "content": "So?"}])
    assert [prompt.count(f"({role})") for role in ("system", "user", "tool")] == [1, 2, 0]
