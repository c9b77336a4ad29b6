import pytest
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from shapes import QUESTION, Place, weather_tool

# Greedy by min_p, since it takes the temperature out of requests to Anthropic.
SETTINGS = {"max_tokens": 200, "parallel_tool_calls": False, "extra_body": {"min_p": 1}}


@pytest.fixture(params=[OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def served(request, base_url, root_url, model):
    provider = OpenAIProvider(base_url=base_url)
    if request.param is AnthropicModel:
        provider = AnthropicProvider(base_url=root_url)
    # It knows by their names which models have this.
    profile = {"supports_json_schema_output": True}
    return request.param(model, provider=provider, settings=SETTINGS, profile=profile)


@pytest.mark.parametrize("output_type", [Place, NativeOutput(Place)], ids=["tool", "native"])
def test_output_is_the_model(served, output_type):
    assert isinstance(Agent(served, output_type=output_type).run_sync(QUESTION).output, Place)


def test_text_is_streamed(served):
    result = Agent(served).run_stream_sync("Say hello.")
    assert "".join(result.stream_text(delta=True)) == Agent(served).run_sync("Say hello.").output


def test_a_tool_is_called_and_answered(served):
    weather, places = weather_tool()
    result = Agent(served, tools=[weather]).run_sync(
        QUESTION, model_settings=lambda _: {"tool_choice": "none" if places else "required"}
    )
    assert len(places) == 1
    assert result.output
