"""Where a grammar offers a call or a constrained answer, the mask does not choose for the model."""

import functools
import json

import numpy as np
import pytest

from stanchion_shared.wire.sequences import GrammarSpec, Sampling
from stanchion_worker.backends.portable.sampler import sample_row
from stanchion_worker.runner import RunnerTraits
from tests.grammar.matching import small_assets, vocabulary
from tests.worker.rig import Rig

PROMPT = [100]
ASSETS = small_assets()


class Leaning:
    """A model with the same odds at every position, and next to none for other tokens."""

    traits = RunnerTraits(
        backend="fake",
        arithmetic="none",
        vocab_size=ASSETS.vocab_size,
        context_length=256,
        block_size=16,
        num_blocks=256,
        context_per_token=3000,
    )

    def __init__(self, odds):
        self.logits = np.full(ASSETS.vocab_size, -40, np.float32)
        for text, chance in odds.items():
            self.logits[vocabulary(False)[2].index(text.encode())] = np.log(chance)

    def forward(self, plan):
        pass

    def sample(self, draws):
        return [sample_row(self.logits, draw) for draw in draws]


@functools.cache
def compiled(spec):
    return vocabulary(False)[0].compile(spec)


def written(odds, texts, trigger, samplings, **options):
    """What the model writes with each sampling, under a grammar that allows only `texts`."""
    spec, spellings = GrammarSpec("choice", json.dumps(texts)), vocabulary(False)[2]
    rig = Rig(assets=ASSETS, grammar_blobs={spec: compiled(spec)}, runner=Leaning(odds), **options)
    fields = {"grammar": spec, "call_trigger": trigger}
    ids = [rig.add(PROMPT, 30, sampling=sampling, **fields) for sampling in samplings]
    rig.finish()
    assert not rig.failures
    return [b"".join(spellings[token] for token in rig.tokens(id_)).decode() for id_ in ids]


@pytest.mark.parametrize(
    ("odds", "texts", "trigger", "expected"),
    [
        ({"H": 0.6, "<": 0.3, "1": 0.01}, ["<c>x", "1"], "<c>", "1"),
        ({"H": 0.3, "<": 0.4, "1": 0.2}, ["<c>x", "1"], "<c>", "<c>x"),
        ({"\n": 0.6, "<": 0.3, "H": 0.1}, ["<c>x", "1"], "<c>", "<c>x"),
        ({"<": 0.6, "c": 0.3, "1": 0.01}, ["<c>x", "<1", "1"], "<c>", "<1"),
        ({"H": 0.6, "[": 0.3, "1": 0.01}, ["[C]x", "1"], "[C]", "1"),
        ({"H": 0.6, "[": 0.3, "C": 0.1}, ["[C]x", "[1]"], "[C]", "[1]"),
    ],
    ids=["prose", "call", "whitespace", "false start", "bracket", "array"],
)
def test_model_calls_only_if_that_is_what_it_would_write(odds, texts, trigger, expected):
    assert written(odds, texts, trigger, [Sampling(temperature=0)]) == [expected]


def test_calls_are_as_likely_as_without_a_mask_and_answers_keep_their_odds():
    odds = {"<": 0.2, "H": 0.796, "1": 0.003, "2": 0.001}
    texts = written(odds, ["<c>x", "1", "2"], "<c>", map(Sampling, range(600)))
    shares = [texts.count(text) / len(texts) for text in ("<c>x", "1", "2")]
    assert shares == pytest.approx([0.2, 0.6, 0.2], abs=0.05)


def test_choice_that_follows_forced_text_is_the_same_with_drafts():
    odds, texts = {"<": 0.4, "H": 0.59, "1": 0.01}, ["so then: <c>x", "so then: 1"]

    def alone(**options):
        return [written(odds, texts, "<c>", [Sampling(s)], **options)[0] for s in range(12)]

    drafted = alone(speculates=True)
    assert drafted == alone(speculates=False)
    assert set(drafted) == set(texts)
