"""`truncation: "auto"` drops whole turns, and seldom moves its cut."""

from itertools import pairwise

import pytest

from tests.gateway.fake_fleet import served_model
from tests.gateway.serving import RESPONSES

CONTEXT = 1000
AUTO = {"truncation": "auto", "instructions": "Be brief.", "max_output_tokens": 50}


def steps(count):
    items = [{"role": "user", "content": "The task."}]
    for n in range(count):
        items += [{"type": "function_call", "call_id": f"c{n}", "name": f"call{n}"}]
        items += [
            {"type": "function_call_output", "call_id": f"c{n}", "output": f"result{n}" + " a" * 9}
        ]
    return items


@pytest.fixture(autouse=True)
def small_context(fleet):
    fleet.served = served_model(context_length=CONTEXT)


def test_it_keeps_the_instructions_the_question_and_the_latest_steps_whole(gateway, fleet):
    assert gateway.refusal(RESPONSES, input=steps(40))["code"] == "context_length_exceeded"
    response = gateway.post(RESPONSES, input=steps(40), **AUTO)

    prompt = gateway.last_prompt()
    kept = [n for n in range(40) if f'"call{n}"' in prompt]
    assert kept == [n for n in range(40) if f"result{n} " in prompt] == list(range(kept[0], 40))
    assert ("Be brief." in prompt, "The task." in prompt) == (True, True)
    assert f"{2 * kept[0]} of the oldest messages" in response.headers["x-stanchion-warning"]
    assert fleet.specs[0].max_tokens == 50


def test_what_fits_is_left_alone(gateway):
    assert "x-stanchion-warning" not in gateway.post(RESPONSES, input=steps(5), **AUTO).headers
    assert "call0" in gateway.last_prompt()


def test_most_turns_of_a_growing_conversation_go_on_from_the_last_prompt(gateway, fleet):
    prompts = []
    for count in range(30, 90):
        gateway.reply(RESPONSES, input=steps(count), **AUTO)
        prompts.append(fleet.specs[0].prompt_ids)
    num_moves = sum(after[: len(before)] != before for before, after in pairwise(prompts))
    assert 0 < num_moves <= len(prompts) // 3
    assert all(CONTEXT // 2 < len(prompt) <= CONTEXT - 50 for prompt in prompts)


@pytest.mark.parametrize("text", ["这个函数返回列表中最大的元素。", "3141592653589793238462643383"])
def test_a_cut_takes_no_more_of_text_that_has_many_tokens(gateway, fleet, text):
    for count in range(20, 60, 3):
        turns = [{"role": role, "content": text} for role in ["user", "assistant"] * count]
        gateway.reply(RESPONSES, input=turns[:-1], **AUTO)
        assert len(fleet.specs[0].prompt_ids) > CONTEXT // 2


def test_a_last_turn_that_cannot_fit_is_refused(gateway):
    items = [*steps(3), {"role": "user", "content": "word " * CONTEXT}]
    assert gateway.refusal(RESPONSES, input=items, **AUTO)["code"] == "context_length_exceeded"
