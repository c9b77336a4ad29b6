import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from stanchion_shared.vocabulary.token_bytes import read_vocabulary
from stanchion_shared.wire.cards import ModelAssets
from tests.gateway.fake_fleet import smol_assets
from tests.gateway.tokenizer_definitions import sentencepiece_assets


def test_byte_level_tokens_decode_as_the_tokenizer_decodes_them():
    tokenizer = Tokenizer.from_str(smol_assets().tokenizer_json)
    vocabulary = read_vocabulary(smol_assets())

    expected = tokenizer.decode_batch([[token_id] for token_id in range(vocabulary.num_tokens)])
    assert [piece.decode(errors="replace") for piece in vocabulary.token_bytes] == expected
    assert vocabulary.control_tokens[2] == "<|im_end|>"
    assert not vocabulary.adds_prefix_space


@pytest.fixture(scope="module")
def sentencepiece():
    tokenizer = Tokenizer.from_str(sentencepiece_assets().tokenizer_json)
    tokenizer.no_truncation()
    return tokenizer, read_vocabulary(sentencepiece_assets())


@settings(derandomize=True, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁<[")))
def test_sentencepiece_tokens_spell_their_text_after_a_space(sentencepiece, text):
    tokenizer, vocabulary = sentencepiece
    token_ids = tokenizer.encode(f"hi {text}").ids
    assert b"".join(vocabulary.token_bytes[i] for i in token_ids).decode() == f" hi {text}"
    assert vocabulary.adds_prefix_space


def test_only_markers_among_control_tokens_keep_their_text(sentencepiece):
    tokenizer, vocabulary = sentencepiece
    assert vocabulary.token_bytes[tokenizer.token_to_id("[INST]")] == b""
    assert vocabulary.token_bytes[tokenizer.token_to_id("[TOOL_CALLS]")] == b"[TOOL_CALLS]"
    assert vocabulary.token_bytes[tokenizer.token_to_id("<think>")] == b"<think>"


def test_padding_is_blank_and_not_counted(sentencepiece):
    tokenizer, vocabulary = sentencepiece
    assert vocabulary.num_tokens == tokenizer.get_vocab_size()
    assert vocabulary.token_bytes[vocabulary.num_tokens :] == [b""] * 3


def test_unigram_pieces_are_numbered_in_order():
    tokenizer = Tokenizer(models.Unigram([("a", -1.0), ("▁b", -1.0)], 0))
    tokenizer.decoder = decoders.Metaspace()
    vocabulary = read_vocabulary(ModelAssets(tokenizer.to_str(), 2, (0,)))
    assert (vocabulary.token_bytes, vocabulary.adds_prefix_space) == ([b"a", b" b"], True)
