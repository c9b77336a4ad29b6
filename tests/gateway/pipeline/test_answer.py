import pytest

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.pipeline.answer import Answer
from stanchion_gateway.protocols.chat import ChatRequest
from stanchion_gateway.protocols.completions import CompletionRequest
from tests.gateway.fake_fleet import EOS, pipeline_model, plan, tokens_of
from tests.gateway.tokenizer_definitions import sentencepiece_assets

HELLO = [{"role": "user", "content": "hi"}]


def test_answer_does_not_depend_on_how_tokens_were_grouped():
    planned = plan(pipeline_model(), CompletionRequest(prompt="a", stop=["京 an"], max_tokens=99))
    token_ids = [*tokens_of("🚲 東京 and more"), EOS]
    wholes = []
    for size in range(1, len(token_ids) + 1):
        answer = Answer(planned, 0)
        for start in range(0, len(token_ids), size):
            reason = "stop" if start + size >= len(token_ids) else None
            update = Update(0, token_ids[start : start + size], finish_reason=reason)
            if answer.feed(update).finish_reason:
                break
        wholes.append(answer.whole())

    assert all(whole == wholes[0] for whole in wholes)
    assert (wholes[0].content, wholes[0].token_ids) == ("🚲 東", token_ids[:-2])


def test_character_cut_by_max_tokens_becomes_a_replacement_character():
    answer = Answer(plan(pipeline_model(), CompletionRequest(prompt="a")), 0)
    assert (
        answer.feed(Update(0, tokens_of("a🚲")[:-1], finish_reason="length")).content == "a\ufffd"
    )


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (ChatRequest(messages=HELLO), "hi hi"),
        (ChatRequest(messages=HELLO, continue_final_message=True), " hi hi"),
        (ChatRequest(messages=HELLO, guided_regex=" hi hi"), " hi hi"),
        (CompletionRequest(prompt="hi"), " hi hi"),
    ],
)
def test_sentencepiece_space_is_dropped_only_before_new_free_text(request_, expected):
    model = pipeline_model(sentencepiece_assets())
    token_ids = model.codec.tokenizer.encode("hi hi", add_special_tokens=False)
    assert Answer(plan(model, request_), 0).feed(Update(0, token_ids)).content == expected
