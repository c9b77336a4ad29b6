"""A window is divided as transformers divides it, and what is streamed is never taken back."""

import random

import pytest

from stanchion_gateway.pipeline.languages import language_code, language_name
from stanchion_gateway.pipeline.segments import divide, num_settled

ZERO = 100


def windows(count):
    """As the rules on timestamps allow them, ended anywhere."""
    rng = random.Random(0)
    for _ in range(count):
        token_ids, time = [], ZERO + rng.randrange(3)
        for _ in range(rng.randint(1, 4)):
            token_ids += [time, *rng.choices(range(ZERO), k=rng.randint(1, 3))]
            token_ids.append(time := time + rng.randint(1, 300))
            time += rng.randrange(2)
        yield token_ids[: rng.randint(1, len(token_ids))]


def test_what_is_settled_is_kept_however_the_window_ends():
    for token_ids in windows(500):
        settled = max(num_settled(token_ids[:end], ZERO) for end in range(len(token_ids) + 1))
        for is_cut in False, True:
            spans, resumes_at = divide(token_ids, ZERO, is_cut=is_cut)
            assert spans[-1].tokens.stop >= settled
            assert resumes_at is None or 0 < resumes_at == spans[-1].end
            assert resumes_at or spans[-1].tokens.stop == len(token_ids)


@pytest.mark.slow
def test_segments_and_the_next_start_are_those_of_transformers():
    import torch
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

    for token_ids in windows(2000):
        arguments = [None], torch.zeros(1), ZERO, [3000], 0.02, 0.01, 2, 0, 0, False, torch.zeros(1)
        theirs, num_frames = WhisperGenerationMixin._retrieve_segment(
            torch.tensor(token_ids), *arguments
        )
        spans, resumes_at = divide(token_ids, ZERO)
        assert 2 * (resumes_at or 1500) == num_frames
        assert [(span.tokens.start, span.start, span.end or 1500) for span in spans] == [
            (s["idxs"][0] - 1, round(float(s["start"]) * 50), round(float(s["end"]) * 50))
            for s in theirs
        ]


@pytest.mark.slow
def test_languages_have_the_names_that_transformers_gives_them():
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    assert {code: language_name(code) for code in LANGUAGES} == LANGUAGES
    assert [language_code(name) for name in LANGUAGES.values()] == list(LANGUAGES)
