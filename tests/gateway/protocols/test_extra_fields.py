"""Prompt logprobs, limits on tokens, hidden thinking and filling in, on the wire."""

import json

import msgspec
import pytest
from tokenizers import Tokenizer

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.http import delivery
from stanchion_gateway.pipeline.answer import Answer
from stanchion_gateway.protocols.completions import CompletionRequest
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.sequences import ThinkingBudget
from tests.gateway.fake_fleet import pipeline_model, plan, served_model, tokens_of
from tests.gateway.serving import CHAT, COMPLETIONS, RESPONSES
from tests.gateway.tokenizer_definitions import sentencepiece_assets
from tests.gateway.tool_templates import OPEN_THINKING, OPTIONAL_THINKING

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
DEEPSEEK = [f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")]


def test_a_completions_prompt_logprobs_are_in_every_choice_and_computed_once(gateway, fleet):
    reply = gateway.reply(COMPLETIONS, prompt=[[50, 51], [52]], n=2, prompt_logprobs=2)
    scores = {
        "51": {"logprob": -0.5, "rank": 1, "decoded_token": "C"},
        "100": {"logprob": -2.0, "rank": 2, "decoded_token": "t"},
    }
    expected = [[None, scores]] * 2 + [[None]] * 2
    assert [choice["prompt_logprobs"] for choice in reply["choices"]] == expected
    assert [spec.num_prompt_logprobs for spec in fleet.specs] == [2, None, 2, None]


def test_a_chats_prompt_logprobs_are_beside_its_choices(gateway, fleet):
    first, *rest = gateway.reply(CHAT, n=2, prompt_logprobs=0)["prompt_logprobs"]
    assert first is None
    assert [list(entry) for entry in rest] == [[str(i)] for i in fleet.specs[0].prompt_ids[1:]]
    assert "prompt_logprobs" not in gateway.reply(CHAT)


@pytest.mark.parametrize(("echoed", "scored"), [(1, 3), (3, 1)])
def test_echo_and_prompt_logprobs_each_get_their_own_number(gateway, echoed, scored):
    reply = gateway.reply(COMPLETIONS, n=2, echo=True, logprobs=echoed, prompt_logprobs=scored)
    for choice in reply["choices"]:
        assert len(choice["logprobs"]["top_logprobs"][1]) == echoed
        assert len(choice["prompt_logprobs"][1]) == scored


@pytest.mark.parametrize(
    "fields", [{"prompt_logprobs": 21}, {"prompt_logprobs": 20, "prompt": [5] * 4000, "n": 128}]
)
def test_prompt_logprobs_are_bounded(gateway, fields):
    error = gateway.refusal(COMPLETIONS, **fields)
    assert (error["param"], error["code"]) == ("prompt_logprobs", "limit_exceeded")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_limits_on_tokens_reach_the_worker(gateway, fleet, path):
    gateway.reply(path, allowed_token_ids=[9, 5, 9], bad_words=[" ice cream", "\n"])
    assert fleet.specs[0].allowed_token_ids == (5, 9)
    words = {tuple(tokens_of(text)) for text in ("ice cream", " ice cream", "\n")}
    assert set(fleet.specs[0].bad_words) == words
    gateway.reply(path, bad_words=[], thinking_token_budget=-1)
    assert not fleet.specs[0].has_token_limits


def test_a_bad_word_is_banned_without_the_space_that_sentencepiece_adds():
    model = pipeline_model(sentencepiece_assets())
    [spec] = plan(model, CompletionRequest(prompt="a", bad_words=["hi"])).specs
    spelled = {tuple(map(model.codec.token_text, word)) for word in spec.bad_words}
    assert spelled == {("h", "i"), (" hi",)}


@pytest.mark.parametrize(
    ("template", "path", "fields", "start"),
    [
        (OPTIONAL_THINKING, CHAT, {}, "<think>"),
        (OPTIONAL_THINKING, RESPONSES, {"guided_choice": ["a"]}, "<think>"),
        (OPEN_THINKING, CHAT, {}, ""),
        (OPTIONAL_THINKING, COMPLETIONS, {"prompt": "Why?"}, "<think>"),
        (OPTIONAL_THINKING, COMPLETIONS, {"prompt": "Why?<think>\nWell,"}, ""),
        (OPTIONAL_THINKING, COMPLETIONS, {"prompt": "Why?<think></think>"}, None),
        (None, CHAT, {}, None),
    ],
    ids=range(7),
)
def test_a_budget_knows_where_thinking_starts(gateway, fleet, template, path, fields, start):
    fleet.served = served_model(template)
    gateway.reply(path, thinking_token_budget=7, **fields)
    [newline], end_ids, after_ids = (tuple(tokens_of(x)) for x in ("\n", "</think>", "\n\n"))
    expected = None if start is None else ThinkingBudget(7, start, end_ids, newline, after_ids)
    assert fleet.specs[0].thinking_budget == expected


def test_hidden_thinking_is_counted_and_never_sent(gateway, fleet):
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say("<think>A secret.</think>\n\nYes.")
    shown, hidden = (gateway.reply(CHAT, include_reasoning=x) for x in (True, False))
    assert shown["choices"][0]["message"].pop("reasoning_content") == "A secret."
    assert (hidden["choices"], hidden["usage"]) == (shown["choices"], shown["usage"])
    for path in (CHAT, RESPONSES):
        for stream in (True, False):
            text = gateway.post(path, include_reasoning=False, stream=stream).text
            assert "Yes" in text
            assert "secret" not in text


@pytest.mark.parametrize(
    ("template", "said", "shown"),
    [
        (
            OPTIONAL_THINKING,
            "<think>A secret \U0001f6b2</think>\n\n\U0001f6b2 Yes.",
            "\U0001f6b2 Yes.",
        ),
        (OPEN_THINKING, "A secret.</think>Yes.", "Yes."),
        (OPTIONAL_THINKING, "<thin ice", "<thin ice"),
        (OPTIONAL_THINKING, "<th", "<th"),
        (OPTIONAL_THINKING, "<think>A secret", None),
    ],
    ids=range(5),
)
def test_hidden_thinking_has_no_logprobs_or_token_ids(gateway, fleet, template, said, shown):
    fleet.served = served_model(template)
    fleet.say(said)
    fields = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    [whole] = gateway.reply(CHAT, **fields)["choices"]
    entries = whole["logprobs"]["content"] if shown else []
    spelled = bytes(byte for entry in entries for byte in entry["bytes"]).decode()
    assert spelled == ("" if shown is None else f"{shown}<|im_end|>")
    assert len(whole["token_ids"]) == len(entries)
    lines = gateway.post(CHAT, stream=True, **fields).text.split("data: ")[1:-1]
    chunks = [json.loads(line)["choices"][0] for line in lines]
    assert [id_ for chunk in chunks for id_ in chunk["token_ids"]] == whole["token_ids"]
    assert "secret" not in gateway.post(RESPONSES, include_reasoning=False, top_logprobs=1).text


def test_a_completion_cannot_hide_its_thinking_and_says_so(gateway):
    assert gateway.refusal(COMPLETIONS, include_reasoning=False)["param"] == "include_reasoning"
    gateway.reply(COMPLETIONS, include_reasoning=True)


def test_a_stream_is_kept_alive_through_hidden_thinking(gateway, fleet, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SILENCE_S", -1)
    fleet.served = served_model(OPTIONAL_THINKING)
    fleet.say("<think>A secret.</think>\n\nYes.")
    assert gateway.post(CHAT, include_reasoning=False, stream=True).text.startswith(": keep-alive")


def filling_model(added):
    assets = sentencepiece_assets()
    tokenizer = Tokenizer.from_str(assets.tokenizer_json)
    tokenizer.add_special_tokens(added)
    changed = {"tokenizer_json": tokenizer.to_str(), "vocab_size": tokenizer.get_vocab_size()}
    return pipeline_model(msgspec.structs.replace(assets, **changed))


def filled(added, **fields):
    model = filling_model(added)
    [spec] = plan(model, CompletionRequest(**{"prompt": "ab", "suffix": "c"} | fields)).specs
    return [model.codec.token_text(token_id) for token_id in spec.prompt_ids]


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (QWEN, "<s>{0} ab{1}c{2}"),
        (DEEPSEEK, "<s>{0} ab{1}c{2}"),
        (["[PREFIX]", "[SUFFIX]"], "<s>{1}c{0} ab"),
    ],
)
def test_a_suffix_is_framed_as_the_model_was_trained(added, expected):
    assert "".join(filled(added)) == expected.format(*added)


def test_code_that_spells_a_fill_in_token_stays_text():
    tokens = filled(QWEN, prompt=QWEN[2], suffix=QWEN[0])
    assert [token for token in tokens if token in QWEN] == QWEN[:3]


def test_the_prefix_may_be_empty_and_is_all_that_is_cut():
    bare = ["<s>", *QWEN[:2], "c", QWEN[2]]
    assert filled(QWEN, prompt="") == bare
    assert filled(QWEN, truncate_prompt_tokens=6) == [*bare[:2], "b", *bare[2:]]
    for fields in ({"truncate_prompt_tokens": 4}, {"suffix": "c" * 9000}):
        with pytest.raises(RequestError) as raised:
            filled(QWEN, **fields)
        assert raised.value.problem.param == "suffix"


def test_a_fill_in_token_ends_the_middle_as_the_models_own_end_does():
    model = filling_model(QWEN)
    planned = plan(model, CompletionRequest(prompt="a", suffix="c"))
    token_ids = model.codec.encode_inner(f"b{QWEN[3]}")
    assert token_ids[-1] in planned.specs[0].stop_token_ids
    delta = Answer(planned, 0).feed(Update(0, token_ids, finish_reason="stop"))
    assert (delta.content, delta.finish_reason, delta.stop_reason) == ("b", "stop", None)


def test_a_suffix_is_refused_without_fill_in_tokens(gateway):
    error = gateway.refusal(COMPLETIONS, suffix="}")
    assert error["code"] == "unsupported_parameter"
    assert "no fill-in-the-middle tokens" in error["message"]
    gateway.reply(COMPLETIONS, suffix="")
