import anthropic
import pytest
from shapes import MESSAGES, Place, weather_tool

TOOL = {"name": "weather", "input_schema": Place.model_json_schema()}


@pytest.fixture(scope="module")
def sdk(root_url):
    with anthropic.Anthropic(base_url=root_url, max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def ask(model):
    greedy = {"extra_body": {"temperature": 0}}
    return {"model": model, "messages": MESSAGES, "max_tokens": 128, **greedy}


def test_message_equals_its_stream_and_its_count(sdk, ask):
    ask |= {"max_tokens": 16, "system": "Be brief."}
    whole = sdk.messages.create(**ask)
    with sdk.messages.stream(**ask) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    count = sdk.messages.count_tokens(model=ask["model"], messages=MESSAGES, system="Be brief.")

    assert text == whole.content[0].text == streamed.content[0].text != ""
    assert (streamed.stop_reason, whole._request_id) == (whole.stop_reason, whole.id)
    usage = streamed.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count.input_tokens - 1)


def test_prefill_goes_on_to_a_stop_sequence(sdk, ask):
    ask["messages"] = [*MESSAGES, {"role": "assistant", "content": "1, 2, 3, 4,"}]
    message = sdk.messages.create(**ask, stop_sequences=["7"])
    assert (message.content[0].text, message.stop_sequence) == (" 5, 6, ", "7")


def test_parse_returns_the_model(sdk, ask):
    assert isinstance(sdk.messages.parse(**ask, output_format=Place).parsed_output, Place)


def test_streamed_call_equals_the_whole_one(sdk, ask):
    ask |= {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "weather"}}
    with sdk.messages.stream(**ask) as stream:
        [call] = stream.get_final_message().content
    assert Place(**call.input) == Place(**sdk.messages.create(**ask).content[0].input)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_runner_calls_and_answers(sdk, ask, stream):
    weather, places = weather_tool()
    runner = sdk.beta.messages.tool_runner(
        **ask,
        tools=[anthropic.beta_tool(weather)],
        tool_choice={"type": "tool", "name": "weather"},
        stream=stream,
    )
    replies = []
    for reply in runner:
        replies.append(reply.get_final_message() if stream else reply)
        runner.set_messages_params(lambda given: given | {"tool_choice": {"type": "none"}})
    assert len(places) == 1
    assert [reply.content[0].type for reply in replies] == ["tool_use", "text"]


def test_errors_are_the_sdks_own(sdk, ask):
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        sdk.messages.create(**ask | {"model": "another"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        sdk.messages.create(**ask, system="word " * 9000)
