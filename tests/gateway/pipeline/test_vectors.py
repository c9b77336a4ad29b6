import itertools

import numpy as np
import pytest
import tokenizers

from stanchion_gateway.pipeline import vectors as replies
from stanchion_gateway.pipeline.encoder_inputs import share_room
from stanchion_gateway.protocols.pooling import EmbeddingRequest, ScoreRequest
from stanchion_shared.wire.cards import EncoderTraits


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for first, second, room in itertools.product(range(1, 7), range(1, 7), range(7, 12)):
        tokenizer.enable_truncation(room)
        token_ids = tokenizer.encode("a " * first, "b " * second).ids
        assert share_room(first, second, room) == (token_ids.count(0), token_ids.count(1))


def test_a_shortened_embedding_has_unit_length():
    traits = EncoderTraits("embed", 3, activation="normalize", can_shorten=True)
    request = EmbeddingRequest(input="a", dimensions=2)
    [item] = replies.vectors(request, traits, np.array([[3, 4, 12]], np.float32))["data"]
    assert item["embedding"] == pytest.approx([0.6, 0.8])


@pytest.mark.filterwarnings("error")
def test_the_sigmoid_takes_any_logit():
    traits = EncoderTraits("score", 1, activation="sigmoid")
    logits = np.array([[-200], [0], [np.log(3)], [200]], np.float32)
    scores = replies.activate(logits, ScoreRequest(text_1="a", text_2="b"), traits)
    assert scores[:, 0] == pytest.approx([0, 0.5, 0.75, 1])
