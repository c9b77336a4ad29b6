import asyncio

import agents
import openai
import pytest
from shapes import QUESTION, Forecast, weather_tool


def run(base_url, model, *turns, stream=False, **options):
    """Each turn goes on from the last by its id alone."""

    async def converse():
        async with openai.AsyncOpenAI(base_url=base_url, max_retries=0) as client:
            served = agents.OpenAIResponsesModel(model, client)
            agent, results, previous = agents.Agent("forecaster", model=served, **options), [], None
            for turn in turns:
                state = {"previous_response_id": previous, "auto_previous_response_id": True}
                if stream:
                    result = agents.Runner.run_streamed(agent, turn, **state)
                    assert [event async for event in result.stream_events()]
                else:
                    result = await agents.Runner.run(agent, turn, **state)
                results, previous = [*results, result], result.last_response_id
            return results

    return asyncio.run(converse())


def settings(**fields):
    return agents.ModelSettings(temperature=0, max_tokens=200, parallel_tool_calls=False, **fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_by_id(base_url, model, client, stream):
    turns = "Say hello.", "Say it again."
    results = run(base_url, model, *turns, stream=stream, model_settings=settings())

    first, second = (result.raw_responses[0].usage for result in results)
    assert second.input_tokens_details.cached_tokens >= first.input_tokens
    items = client.responses.input_items.list(results[1].last_response_id, order="asc")
    assert [item.content[0].text for item in items] == [turns[0], results[0].final_output, turns[1]]


@pytest.mark.parametrize("stream", [False, True])
def test_tools_beside_an_output_type(base_url, model, stream):
    weather, places = weather_tool()
    [result] = run(
        *(base_url, model, QUESTION),
        stream=stream,
        tools=[agents.function_tool(weather), agents.WebSearchTool()],
        output_type=Forecast,
        model_settings=settings(tool_choice="required"),  # which the SDK lifts after a call
    )
    assert places
    assert isinstance(result.final_output, Forecast)
