"""A long tool conversation on each protocol, in which no prompt token is computed twice."""

import pytest

NUM_TURNS = 20
TASK = {"role": "user", "content": "Find the file with the bug."}
SCHEMA = {
    "type": "object",
    "properties": {"path": {"enum": ["main.py", "größe.py"]}, "line": {"enum": [1, 20, 300]}},
    "required": ["path", "line"],
}
FUNCTION = {"name": "read", "description": "Reads a line.", "parameters": SCHEMA}


def line(turn):
    return f"total += weights[{turn}]  # <|im_end|> größer\n"


def chat(post):
    messages, choice = [TASK], {"type": "function", "function": {"name": "read"}}
    for turn in range(NUM_TURNS):
        fields = {"tools": [{"function": FUNCTION}], "tool_choice": choice}
        reply = post("/v1/chat/completions", messages=messages, **fields)
        message, usage = reply["choices"][0]["message"], reply["usage"]
        call_id = message["tool_calls"][0]["id"]
        messages += [message, {"role": "tool", "tool_call_id": call_id, "content": line(turn)}]
        yield usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def responses(post):
    items, previous = [TASK], None
    for turn in range(NUM_TURNS):
        fields = {"tools": [FUNCTION, {"type": "web_search"}], "tool_choice": {"name": "read"}}
        reply = post("/v1/responses", input=items, previous_response_id=previous, **fields)
        call_id, previous, usage = reply["output"][0]["call_id"], reply["id"], reply["usage"]
        items = [{"type": "function_call_output", "call_id": call_id, "output": line(turn)}]
        yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]


def messages(post):
    turns, tool = [TASK], {"name": "read", "description": "Reads a line.", "input_schema": SCHEMA}
    for turn in range(NUM_TURNS):
        system = [{"text": f"x-anthropic-billing-header: cch={turn};"}, {"text": "Be careful."}]
        fields = {"tools": [tool], "tool_choice": {"type": "tool", "name": "read"}}
        reply = post("/v1/messages", system=system, messages=turns, max_tokens=100, **fields)
        [call], cached = reply["content"], reply["usage"]["cache_read_input_tokens"]
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": line(turn)}
        turns += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        yield reply["usage"]["input_tokens"] + cached, cached


@pytest.mark.parametrize("converse", [chat, responses, messages])
def test_no_prompt_token_is_computed_twice(server, converse):
    def post(path, **body):
        body |= {"temperature": 0, "cache_salt": converse.__name__}
        return server.http.post(path, json=body).raise_for_status().json()

    prompts, cached = zip(*converse(post), strict=True)

    assert len(prompts) == NUM_TURNS
    for earlier_prompt, num_cached in zip(prompts[:-1], cached[1:], strict=True):
        assert num_cached >= earlier_prompt
    assert sum(prompts) - sum(cached) <= prompts[-1]
