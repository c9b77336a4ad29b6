import itertools
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from stanchion_gateway.pipeline.encoder_inputs import share_room
from stanchion_gateway.pipeline.encoder_plan import plan_encoding
from stanchion_gateway.pipeline.tasks import PoolingTask, ScoreTask
from stanchion_shared.wire.cards import EncoderTraits
from tests.gateway.fake_fleet import pipeline_model, served_model


def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for first, second, room in itertools.product(range(1, 7), range(1, 7), range(7, 12)):
        tokenizer.enable_truncation(room)
        token_ids = tokenizer.encode("a " * first, "b " * second).ids
        assert share_room(first, second, room) == (token_ids.count(0), token_ids.count(1))


def results(task, traits, rows):
    model = replace(pipeline_model(), card=served_model(encoder=traits).card)
    return plan_encoding(model, task).finish(np.array(rows, np.float32))


def test_a_shortened_embedding_has_unit_length():
    traits = EncoderTraits("embed", 3, activation="normalize", can_shorten=True)
    task = PoolingTask(model=None, operation="", work="embed", inputs=["a"], dimensions=2)
    assert results(task, traits, [[3, 4, 12]])[0] == pytest.approx([0.6, 0.8])


@pytest.mark.filterwarnings("error")
def test_the_sigmoid_takes_any_logit():
    traits = EncoderTraits("score", 1, activation="sigmoid")
    task = ScoreTask(model=None, operation="", firsts=["a"], seconds=["b"] * 4, names=("", ""))
    scores = results(task, traits, [[-200], [0], [np.log(3)], [200]])
    assert scores[:, 0] == pytest.approx([0, 0.5, 0.75, 1])
