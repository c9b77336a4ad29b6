import openai
import pytest
from shapes import MESSAGES, QUESTION, Forecast, Place

TOOLS = [openai.pydantic_function_tool(Place)]


@pytest.fixture
def chat(model):
    return {"model": model, "messages": MESSAGES, "temperature": 0, "max_tokens": 128}


@pytest.fixture
def ask(model):
    return {"model": model, "input": QUESTION, "temperature": 0, "max_output_tokens": 128}


def test_parse_and_its_streaming_helper_agree(client, chat):
    parsed = (
        client.chat.completions.parse(**chat, response_format=Forecast).choices[0].message.parsed
    )
    with client.chat.completions.stream(**chat, response_format=Forecast) as stream:
        done = [event.parsed for event in stream if event.type == "content.done"]
    assert isinstance(parsed, Forecast)
    assert done == [parsed]


def test_parse_raises_for_an_answer_that_was_cut_short(client, chat):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**chat | {"max_tokens": 3}, response_format=Forecast)


def test_streamed_tool_call_is_parsed_and_can_be_answered(client, chat):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(**chat, **options) as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    chat |= {"messages": [*MESSAGES, message, result], "max_tokens": 8}
    reply = client.chat.completions.create(**chat, tools=TOOLS, tool_choice="none")
    assert reply.choices[0].message.content


def test_response_equals_its_stream(client, ask):
    ask["max_output_tokens"] = 16
    with client.responses.stream(**ask) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == client.responses.create(**ask).output_text != ""


def test_response_is_parsed_whole_and_streamed(client, ask):
    parsed = client.responses.parse(**ask, text_format=Forecast).output_parsed
    with client.responses.stream(**ask, text_format=Forecast) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Forecast)


def test_responses_function_call_is_parsed_and_can_be_answered(client, ask):
    choice = {"type": "function", "name": "Place"}
    [call] = client.responses.parse(**ask, tools=TOOLS, tool_choice=choice).output
    assert isinstance(call.parsed_arguments, Place)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    ask |= {"input": [*MESSAGES, call, result], "max_output_tokens": 8}
    assert client.responses.create(**ask).output_text


def test_background_stream_is_resumed_by_the_streaming_helper(client, ask):
    ask["max_output_tokens"] = 32
    with client.responses.create(**ask, background=True, stream=True) as stream:
        id_, last_seen = next(stream).response.id, next(stream).sequence_number
    with client.responses.stream(response_id=id_, starting_after=last_seen) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == client.responses.create(**ask).output_text
    assert "".join(deltas) == client.responses.retrieve(id_).output_text
