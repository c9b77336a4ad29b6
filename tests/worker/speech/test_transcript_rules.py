"""The masks and the rule that reads logits leave the tokens that transformers' processors do."""

import numpy as np
import pytest
import torch
import transformers

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.constraints.masks import unpack
from stanchion_worker.engine.transcript_rules import TranscriptRules
from stanchion_worker.plan import Draw
from stanchion_worker.speech.timestamp_choice import settled
from stanchion_worker.speech.whisper_config import read_config, read_traits
from tests.worker.speech.tiny_whisper import (
    FIRST_TIMESTAMP,
    GENERATION,
    IDS,
    PROMPT,
    VOCAB_SIZE,
    write_whisper,
)


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    folder = write_whisper(tmp_path_factory.mktemp("whisper"))
    traits = read_traits(folder, read_config(folder))
    return TranscriptRules(traits, VOCAB_SIZE, (IDS["endoftext"],))


def processors(has_timestamps):
    config, start = transformers.GenerationConfig(**GENERATION), len(PROMPT)
    return transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, start),
            transformers.SuppressTokensLogitsProcessor(config.suppress_tokens),
            *[transformers.WhisperTimeStampLogitsProcessor(config, start)] * has_timestamps,
        ]
    )


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_random_walks_agree_with_transformers(rules, has_timestamps):
    rng, process, num_due = np.random.default_rng(0), processors(has_timestamps), 0
    for _ in range(40):
        output_ids = []
        for _ in range(20):
            logits = rng.normal(0, 2, VOCAB_SIZE).astype(np.float32)
            given = Draw(0, Sampling(), mask=rules.mask(output_ids, has_timestamps))
            given.first_timestamp_id = FIRST_TIMESTAMP if has_timestamps else None
            draw = settled(given, logits)
            expected = process(torch.tensor([PROMPT + output_ids]), torch.tensor(logits[None]))
            is_allowed = unpack(draw.mask, VOCAB_SIZE)
            assert is_allowed.tolist() == expected[0].isfinite().tolist(), output_ids
            num_due += draw is not given
            output_ids.append(int(rng.choice(np.flatnonzero(is_allowed))))
    assert (num_due > 50) == has_timestamps


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_left_to_the_sampler(rules, value):
    draw = Draw(0, Sampling(), mask=rules.mask([FIRST_TIMESTAMP, 5], True))
    draw.first_timestamp_id = FIRST_TIMESTAMP
    assert settled(draw, np.full(VOCAB_SIZE, value, np.float32)) is draw
