from dataclasses import replace

import pytest

from stanchion_gateway.dispatch.fleet import Update
from stanchion_gateway.pipeline.answer import Answer
from stanchion_gateway.pipeline.plan import Planner
from stanchion_gateway.protocols.openai.options import ChatRequest, CompletionRequest
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codec
from tests.gateway.fake_fleet import EOS, served_model, smol_codec, tokens_of
from tests.gateway.tokenizer_definitions import sentencepiece_assets

HELLO = [{"role": "user", "content": "hi"}]


def test_answer_does_not_depend_on_how_tokens_were_grouped():
    planner = Planner(GatewaySettings(), served_model(), smol_codec())
    job = planner.completion(CompletionRequest(prompt="a", stop=["京 an"], max_tokens=99))
    token_ids = [*tokens_of("🚲 東京 and more"), EOS]
    wholes = []
    for size in range(1, len(token_ids) + 1):
        answer = Answer(job, 0)
        for start in range(0, len(token_ids), size):
            reason = "stop" if start + size >= len(token_ids) else None
            update = Update(0, token_ids[start : start + size], finish_reason=reason)
            if answer.feed(update).finish_reason:
                break
        wholes.append(answer.whole())

    assert all(whole == wholes[0] for whole in wholes)
    assert (wholes[0].content, wholes[0].token_ids) == ("🚲 東", token_ids[:-2])


def test_character_cut_by_max_tokens_becomes_a_replacement_character():
    planner = Planner(GatewaySettings(), served_model(), smol_codec())
    answer = Answer(planner.completion(CompletionRequest(prompt="a")), 0)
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
    assets = sentencepiece_assets()
    codec = Codec(assets)
    planner = Planner(GatewaySettings(), replace(served_model(), assets=assets), codec)
    plan = planner.chat if isinstance(request_, ChatRequest) else planner.completion
    token_ids = codec.tokenizer.encode("hi hi", add_special_tokens=False)
    assert Answer(plan(request_), 0).feed(Update(0, token_ids)).content == expected
