import itertools
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import tokenizers

from stanchion_gateway.pipeline.encoder_inputs import share_room
from stanchion_gateway.pipeline.encoder_plan import is_quick, plan_encoding
from stanchion_gateway.pipeline.tasks import Caller, PoolingTask, ScoreTask
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.cards import EncoderTraits, InputTemplate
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
    return plan_encoding(model, task, Caller()).finish(np.array(rows, np.float32))


def test_only_a_few_short_texts_without_a_template_are_planned_on_the_event_loop():
    def quick(inputs, **traits):
        card = served_model(encoder=EncoderTraits("embed", 3, **traits)).card
        task = PoolingTask(model=None, operation="", work="embed", inputs=inputs)
        return is_quick(replace(pipeline_model(), card=card), task)

    assert quick(["a short text"])
    assert not quick(["a" * 10_000])
    assert not quick([""] * 1000)
    assert not quick(["a"], template=InputTemplate("default"))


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


CLASSIFY = PoolingTask(
    model=None, operation="", work="classify", inputs=["a"], wants_probabilities=True
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("problem_type", "logits", "expected"),
    [
        ("", [200, 200 + np.log(3)], [0.25, 0.75]),
        ("single_label_classification", [0, np.log(3)], [0.25, 0.75]),
        ("multi_label_classification", [0, np.log(3)], [0.5, 0.75]),
        ("", [np.log(3)], [0.75]),
        ("regression", [4.5], [4.5]),
    ],
)
def test_probabilities_follow_the_problem_type(problem_type, logits, expected):
    labels = tuple(map(str, logits))
    traits = EncoderTraits("score", len(logits), labels=labels, problem_type=problem_type)
    assert results(CLASSIFY, traits, [logits])[0] == pytest.approx(expected, abs=1e-5)
    unactivated = replace(CLASSIFY, use_activation=False)
    assert results(unactivated, traits, [logits])[0] == pytest.approx(logits)


def test_an_older_workers_card_is_read_but_cannot_classify():
    older = msgspec.convert({"task": "score", "width": 2}, EncoderTraits)
    with pytest.raises(RequestError, match="upgrade"):
        results(CLASSIFY, older, [[0, 1]])
