from functools import partial

import litellm
import pytest
from shapes import MESSAGES, Forecast, Place

litellm.telemetry = False


@pytest.fixture(params=["openai", "hosted_vllm"])
def complete(request, base_url, model):
    options = {"api_base": base_url, "messages": MESSAGES, "temperature": 0, "max_tokens": 128}
    return partial(litellm.completion, model=f"{request.param}/{model}", **options)


def test_stream_adds_up_to_the_whole_reply(complete):
    whole = complete(max_tokens=16)
    chunks = list(complete(max_tokens=16, stream=True, stream_options={"include_usage": True}))
    joined = litellm.stream_chunk_builder(chunks)
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.usage.total_tokens == whole.usage.total_tokens


def test_schema(complete):
    assert Forecast.model_validate_json(
        complete(response_format=Forecast).choices[0].message.content
    )


def test_tool_call(complete):
    tool = {
        "type": "function",
        "function": {"name": "look", "parameters": Place.model_json_schema()},
    }
    reply = complete(tools=[tool], tool_choice={"type": "function", "function": {"name": "look"}})
    assert Place.model_validate_json(reply.choices[0].message.tool_calls[0].function.arguments)


def test_long_prompt_is_recognised_as_such(complete):
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(messages=[{"role": "user", "content": "word " * 9000}])
