import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from shapes import QUESTION, Forecast, Place


@pytest.fixture(params=["chat", "responses"])
def llm(request, base_url, model):
    return ChatOpenAI(
        base_url=base_url,
        model=model,
        temperature=0,
        max_tokens=128,
        max_retries=0,
        use_responses_api=request.param == "responses",
    )


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(llm, method):
    assert isinstance(
        llm.with_structured_output(Forecast, method=method).invoke(QUESTION), Forecast
    )


def test_bound_tool_is_called_in_a_stream_and_answered(llm):
    first, *rest = llm.bind_tools([Place], tool_choice="Place").stream(QUESTION)
    message = sum(rest, first)
    [call] = message.tool_calls
    Place.model_validate(call["args"])

    history = [HumanMessage(QUESTION), message, ToolMessage("Sunny", tool_call_id=call["id"])]
    reply = llm.bind_tools([Place]).invoke(history)
    assert reply.text or reply.tool_calls
    assert reply.usage_metadata["input_token_details"]["cache_read"] > 0


def test_long_prompt_is_recognised_as_such(llm):
    with pytest.raises(ContextOverflowError):
        llm.invoke("word " * 9000)
