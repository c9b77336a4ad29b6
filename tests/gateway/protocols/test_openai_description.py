"""Replies and chunks against OpenAI's own description of its API."""

from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from stanchion_shared.dialects.known import HERMES
from stanchion_shared.errors import unavailable
from tests.gateway.fake_fleet import HANG, served_model
from tests.gateway.fake_whisper import TRANSCRIPTIONS, TRANSLATIONS, FakeWhisper, counting
from tests.gateway.serving import CHAT, COMPLETIONS, HELLO, RESPONSES, parse_events, serve
from tests.gateway.tool_templates import OPTIONAL_THINKING

DESCRIPTION = Path(__file__).parents[4] / "shared/data/openai-openapi/openapi.yaml"
pytestmark = pytest.mark.skipif(
    not DESCRIPTION.exists(), reason=f"OpenAI's API description is not at {DESCRIPTION}"
)

SCRIPTS = {
    "text": ["größer 🚲"],
    "empty": [],
    "everything": [
        "<think>Hm.</think>\n\nWait.",
        HERMES.render([("f", '{"a": 1}'), ("f", "{}")]),
    ],
}
every_script = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)


def expand_nullable(node):
    """Validators ignore `nullable: true`, which is left over from OpenAPI 3.0."""
    if isinstance(node, list):
        return [expand_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    expanded = {key: expand_nullable(value) for key, value in node.items()}
    return {"anyOf": [expanded, {"type": "null"}]} if node.get("nullable") is True else expanded


@pytest.fixture(scope="module")
def check():
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    schemas = yaml.load(DESCRIPTION.read_bytes(), loader)["components"]["schemas"]
    components = {"schemas": expand_nullable(schemas)}

    def check(name, *values):
        assert values
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        for value in values:
            Draft202012Validator(schema).validate(value)

    return check


@every_script
@pytest.mark.parametrize("options", [{}, {"logprobs": True, "top_logprobs": 4, "max_tokens": 30}])
def test_chat(gateway, fleet, check, script, options):
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say(*script)
    fields = {"tools": [{"function": {"name": "f"}}], "stream_options": {"include_usage": True}}
    check("CreateChatCompletionResponse", gateway.reply(CHAT, **fields, **options))
    check("CreateChatCompletionStreamResponse", *gateway.chunks(CHAT, **fields, **options))


@pytest.mark.parametrize("options", [{}, {"logprobs": 4, "n": 2}])
def test_completions(gateway, check, options):
    check("CreateCompletionResponse", gateway.reply(COMPLETIONS, **options))
    chunks = gateway.chunks(COMPLETIONS, stream_options={"include_usage": True}, **options)
    # The description has one schema for replies and chunks, and it forgets that an unfinished
    # chunk's finish_reason is null.
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        choice["finish_reason"] = choice["finish_reason"] or "stop"
    check("CreateCompletionResponse", *chunks)


@every_script
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_logprobs": 2, "max_output_tokens": 30, "instructions": "Go.", "metadata": {"a": "b"}},
        {"tool_choice": {"type": "function", "name": "f"}},
        {"text": {"format": {"type": "json_schema", "name": "a", "schema": {}}}},
    ],
)
def test_responses(gateway, fleet, check, script, options):
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say(*script)
    tools = [{"type": "function", "name": "f"}]
    check("Response", gateway.reply(RESPONSES, tools=tools, **options))
    check("ResponseStreamEvent", *gateway.chunks(RESPONSES, tools=tools, **options))


def test_functions_and_custom_tools(gateway, fleet, check):
    fleet.say('<tool_call>\n{"name": "f", "arguments": {"input": "a b"}}\n</tool_call>')
    check("CreateChatCompletionResponse", gateway.reply(CHAT, functions=[{"name": "f"}]))
    check("CreateChatCompletionStreamResponse", *gateway.chunks(CHAT, functions=[{"name": "f"}]))
    tools = [{"type": "custom", "custom": {"name": "f"}}]
    check("CreateChatCompletionResponse", gateway.reply(CHAT, tools=tools))
    tool = {"type": "custom", "name": "f"}
    check("Response", gateway.reply(RESPONSES, tools=[tool], tool_choice=tool))
    check("ResponseStreamEvent", *gateway.chunks(RESPONSES, tools=[tool]))


def test_models_and_errors(gateway, fleet, check):
    check("ListModelsResponse", gateway.http.get("/v1/models").json())
    check("ErrorResponse", gateway.post(CHAT, n=0).json(), gateway.http.get("/nowhere").json())
    fleet.say("Hello", unavailable("No worker.", code="no_worker"))
    check("ErrorResponse", gateway.chunks(CHAT)[-1])
    check("ResponseStreamEvent", *gateway.chunks(RESPONSES))


def test_kept_and_background_responses(storing, check):
    fleet = storing.fleet
    fleet.say(HERMES.render([("files__read", "{}"), ("tool_search", '{"query": "a"}')]))
    group = {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}
    tools = [group, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}]
    events = storing.chunks(RESPONSES, background=True, tools=tools)
    check("ResponseStreamEvent", *events)

    first = events[-1]["response"]
    result = {"type": "function_call_output", "call_id": "a", "output": "b"}
    fleet.say(HANG)
    fields = {"input": [result, {"role": "assistant", "content": "c"}, *HELLO], "background": True}
    queued = storing.reply(RESPONSES, previous_response_id=first["id"], **fields)
    path = f"{RESPONSES}/{queued['id']}"
    check("Response", queued, storing.http.get(path).json(), storing.reply(f"{path}/cancel"))
    check("ResponseItemList", storing.http.get(f"{path}/input_items").json())
    check("ResponseStreamEvent", *parse_events(storing.http.get(f"{path}?stream=true").text))


def test_transcriptions_and_translations(check):
    files, verbose = {"file": counting(3)}, {"response_format": "verbose_json"}
    logprobs = {"include[]": "logprobs"}
    with serve(fleet=FakeWhisper()) as gateway:
        for path, fields, name in [
            (TRANSCRIPTIONS, logprobs, "CreateTranscriptionResponseJson"),
            (TRANSCRIPTIONS, verbose, "CreateTranscriptionResponseVerboseJson"),
            (TRANSLATIONS, {}, "CreateTranslationResponseJson"),
            (TRANSLATIONS, verbose, "CreateTranslationResponseVerboseJson"),
        ]:
            check(name, gateway.http.post(path, files=files, data=fields).json())
        stream = gateway.http.post(TRANSCRIPTIONS, files=files, data={"stream": True, **logprobs})
        check("CreateTranscriptionResponseStreamEvent", *parse_events(stream.text))
