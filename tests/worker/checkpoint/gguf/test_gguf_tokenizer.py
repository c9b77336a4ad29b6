"""The tokenizer that is rebuilt from a file splits text as llama.cpp and the publishers do."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from stanchion_gateway.text.tokenizer import Tokenizer as GatewayTokenizer
from stanchion_shared.errors import StartupError
from stanchion_shared.vocabulary import token_bytes
from stanchion_shared.wire.cards import ModelAssets
from stanchion_worker.checkpoint.gguf.header import Header
from stanchion_worker.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from stanchion_worker.checkpoint.gguf.tokenizer import build_tokenizer
from stanchion_worker.checkpoint.gguf.vocabulary import read_vocabulary
from tests.harness.servers import MODEL
from tests.worker.checkpoint.gguf.tiny_gguf import (
    byte_vocabulary,
    smollm2_vocabulary,
    tokenizer_keys,
)

RECORD = json.loads(Path(__file__).with_name("recorded_tokens.json").read_bytes())
TEXTS = RECORD["texts"]
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def header_of(metadata):
    return Header(Path("/models/mine.gguf"), metadata, {})


def rebuilt(metadata):
    header = header_of(metadata)
    return Tokenizer.from_str(build_tokenizer(header, read_vocabulary(header)).to_str())


def recorded(name, **changes):
    if name in PRE_TOKENIZERS:
        return tokenizer_keys(**RECORD["vocabularies"]["llama-bpe"] | changes, pre=name)
    keys = tokenizer_keys(**RECORD["vocabularies"][name] | changes)
    return keys | {"general.architecture": name.replace("-", "")}


def with_token(name, token, kind):
    given = RECORD["vocabularies"][name]
    more = {"tokens": token, "token_type": kind, "scores": -1000.0}
    return {key: [*given[key], value] for key, value in more.items()}


def bytes_of_tokens(tokenizer, vocab_size):
    assets = ModelAssets(tokenizer_json=tokenizer.to_str(), vocab_size=vocab_size, eos_token_ids=())
    return token_bytes.read_vocabulary(assets)


def end_tokens(added, **keys):
    vocabulary = read_vocabulary(header_of(byte_vocabulary(added, **keys)))
    return [vocabulary.text(token_id) for token_id in vocabulary.end_ids]


@pytest.mark.parametrize("name", RECORD["ids"])
def test_ids_are_those_of_llama_cpp(name):
    assert [each.ids for each in rebuilt(recorded(name)).encode_batch(TEXTS)] == RECORD["ids"][name]


def test_smollm2s_tokenizer_is_its_published_one():
    ours = rebuilt(smollm2_vocabulary())
    published = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    text = "<|im_start|>".join([*TEXTS, Path(__file__).read_text()])
    assert ours.encode(text).ids == published.encode(text).ids
    assert bytes_of_tokens(ours, 49152) == bytes_of_tokens(published, 49152)


def test_kimi_parts_words_by_script_and_case():
    text = "中文camelCase's 12345"
    pieces = rebuilt(recorded("kimi-k2")).pre_tokenizer.pre_tokenize_str(text)
    assert [text[a:b] for _, (a, b) in pieces] == ["中文", "camel", "Case's", " ", "123", "45"]


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "gemma-4"])
def test_the_bytes_of_a_texts_tokens_are_the_text(name):
    tokenizer = rebuilt(recorded(name))
    vocabulary = bytes_of_tokens(tokenizer, tokenizer.get_vocab_size())
    for text in TEXTS[:3]:
        spelled = b"".join(vocabulary.token_bytes[each] for each in tokenizer.encode(text).ids)
        assert spelled.decode() == " " * vocabulary.adds_prefix_space + text


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "gemma-4"])
def test_a_client_cannot_spell_a_control_token(name):
    tokenizer = rebuilt(recorded(name))
    controls = bytes_of_tokens(tokenizer, tokenizer.get_vocab_size()).control_tokens
    text = "".join(controls.values())
    ids = GatewayTokenizer(tokenizer.to_str()).encode_aliased(text, add_special_tokens=False)
    assert controls
    assert controls.keys().isdisjoint(ids)


def test_gemmas_runs_of_spaces_are_whole_tokens_and_no_space_is_put_first():
    changes = with_token("llama-spm", "   ", USER_DEFINED)
    tokenizer = rebuilt(recorded("llama-spm", **changes, add_space_prefix=False))
    assert tokenizer.encode("a   b").tokens == ["<s>", "a", "   ", "b"]


def test_mistrals_instruction_gets_one_space_and_not_two():
    tokenizer = rebuilt(recorded("llama-spm", **with_token("llama-spm", "[INST]", CONTROL)))
    assert tokenizer.encode("[INST] a").tokens == ["<s>", "[INST]", "\u2581a"]


def test_without_scores_the_earlier_token_is_made_first():
    for tokens in (["ab", "bc"], ["bc", "ab"]):
        keys = {"tokens": ["<unk>", "<s>", "</s>", *"abc", *tokens], "scores": [-1000.0] * 8}
        tokenizer = rebuilt(tokenizer_keys(model="llama", add_space_prefix=False, **keys))
        assert tokens[0] in tokenizer.encode("abc").tokens


@pytest.mark.parametrize(("stated", "composes"), [({}, True), ({"normalizer.nfc": False}, False)])
def test_qwen_composes_accents_unless_the_file_says_otherwise(stated, composes):
    tokenizer = rebuilt(byte_vocabulary(pre="qwen2", **stated))
    assert (tokenizer.encode("e\u0301").ids == tokenizer.encode("\u00e9").ids) == composes


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({}, ["a"]),
        ({"add_bos_token": True}, ["<b $:>", "a"]),
        ({"add_bos_token": True, "bos_token_id": 2**32 - 1}, ["a"]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, ["a", "<e>"]),
    ],
)
def test_a_text_is_framed_as_the_file_says(keys, tokens):
    ids = {"bos_token_id": 257, "eos_token_id": 258}
    tokenizer = rebuilt(byte_vocabulary({"<b $:>": CONTROL, "<e>": CONTROL}, **ids | keys))
    assert tokenizer.encode("a").tokens == tokens


def test_padding_has_no_text_and_moves_no_id():
    added = {"[PAD257]": UNUSED, "<think>": USER_DEFINED, "[PAD259]": USER_DEFINED, "x1": UNUSED}
    tokenizer = rebuilt(byte_vocabulary(added))
    vocabulary = bytes_of_tokens(tokenizer, 261)
    assert tokenizer.encode("<think>").ids == [258]
    assert vocabulary.token_bytes[256:] == [b"ab", b"", b"<think>", b"", b""]
    assert vocabulary.num_tokens == 259


def test_stated_and_known_end_tokens_end_an_answer():
    added = dict.fromkeys(["<a>", "<b>", "<c>", "<d>", "<|im_end|>"], CONTROL)
    ids = {"eos_token_id": 257, "eot_token_id": 258, "eom_token_id": 259}
    assert end_tokens(added, **ids) == ["<a>", "<b>", "<c>", "<|im_end|>"]


def test_an_end_token_that_a_file_mislabels_is_a_control_token():
    tokenizer = rebuilt(byte_vocabulary({"<end_of_turn>": NORMAL}))
    assert bytes_of_tokens(tokenizer, 258).control_tokens == {257: "<end_of_turn>"}


def test_the_end_of_a_message_ends_phis_answer_but_not_gpt_osss():
    assert end_tokens({"<|end|>": CONTROL}) == ["<|end|>"]
    harmony = dict.fromkeys(["<|return|>", "<|end|>", "<|call|>"], CONTROL)
    assert end_tokens(harmony) == ["<|return|>", "<|call|>"]


@pytest.mark.parametrize(("kind", "ends"), [(CONTROL, ["</s>"]), (USER_DEFINED, []), (NORMAL, [])])
def test_a_tag_of_html_ends_no_answer(kind, ends):
    assert end_tokens({"</s>": kind}) == ends


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"pre": "novel"}, "the pre-tokenizer 'novel', .*llama-bpe"),
        ({"pre": None}, "does not say how .*tokenizer.ggml.pre"),
        ({"pre": "default"}, "does not say how"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"merges": []}, "lacks tokenizer.ggml.merges"),
        ({"tokens": []}, "holds no vocabulary"),
        ({"token_type": [1]}, "257 tokens and 1 values in tokenizer.ggml.token_type"),
        ({"eos_token_id": "last"}, "faulty .*eos_token_id"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(keys, problem):
    with pytest.raises(StartupError, match=f"^/models/mine.gguf .*{problem}"):
        rebuilt(byte_vocabulary() | tokenizer_keys(**keys))
