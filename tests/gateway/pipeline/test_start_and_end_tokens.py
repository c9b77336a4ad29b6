import msgspec
import pytest

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.pipeline.answer import Answer
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.protocols.completions import CompletionRequest
from tests.gateway.fake_fleet import pipeline_model, plan
from tests.gateway.tokenizer_definitions import sentencepiece_assets

START, ENDS = 1, (0, 2)
TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def model():
    assets = msgspec.structs.replace(
        sentencepiece_assets(),
        eos_token_ids=ENDS,
        chat_templates={"default": TEMPLATE},
        special_tokens={"bos_token": "<s>"},
    )
    return pipeline_model(assets)


@pytest.mark.parametrize("prompt", ["hi", "<s>hi"])
def test_a_completion_has_the_start_token_once(model, prompt):
    prompt_ids = plan(model, CompletionRequest(prompt=prompt)).specs[0].prompt_ids
    assert (prompt_ids[0], prompt_ids.count(START)) == (START, 1)


@pytest.mark.parametrize("add_special_tokens", [False, True])
@pytest.mark.parametrize("content", ["hi", "<s>hi"])
def test_a_chat_has_the_start_token_once(model, content, add_special_tokens):
    messages = [{"role": "user", "content": content}]
    planned = plan(model, ChatRequest(messages=messages, add_special_tokens=add_special_tokens))
    prompt_ids = planned.specs[0].prompt_ids
    assert (prompt_ids[0], prompt_ids.count(START)) == (START, 1)


def test_start_tokens_that_a_client_spells_out_are_all_kept(model):
    for add_special_tokens in (False, True):
        assert (
            model.codec.tokenizer.encode("<s><s>", add_special_tokens=add_special_tokens)
            == [START] * 2
        )


@pytest.mark.parametrize("end", ENDS)
def test_fallback_bytes_stream_as_whole_characters_up_to_any_end_token(model, end):
    planned = plan(model, ChatRequest(messages=[{"role": "user", "content": "hi"}]))
    assert planned.specs[0].stop_token_ids == ENDS
    answer = Answer(planned, 0)
    token_ids = model.codec.tokenizer.encode("hi  東🚲 hi", add_special_tokens=False)
    pieces = [answer.feed(Update(0, [token_id])).content for token_id in token_ids]
    assert pieces == ["hi", " ", " ", "", "", "東", "", "", "", "🚲", " hi"]
    last = answer.feed(Update(0, [end], finish_reason="stop"))
    assert (last.content, last.finish_reason, last.stop_reason) == ("", "stop", None)
