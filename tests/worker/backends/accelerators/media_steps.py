"""Steps with images or audio, run on an accelerator and on the portable backend side by side."""

import numpy as np
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.plan import BlockCopy, Chunk, Draw, ImageRows, StepPlan, Window
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.speech.speech_runner import SpeechRunner
from stanchion_worker.speech.whisper_config import read_config
from tests.worker.backends.accelerators.npu_attention_models import heads
from tests.worker.backends.accelerators.npu_parts import noise, relative_error
from tests.worker.backends.stepping import random_tokens
from tests.worker.speech import tiny_whisper

TOKENS = random_tokens(200)
RUNS = ((3, 8), (30, 150))  # the second is longer than the window, and crosses a page
CROSS_LENGTH = 200
AXES = (0, 1, 2) * 4
SEEING = [
    heads(32, 2, 1, 24, rope_axes=AXES, sees_ahead=True, window=Window(40)),
    heads(32, 2, 1, sees_ahead=True),
]
HEARING = [heads(32, 2, 1, 24, rope_axes=AXES), heads(32, 2, 2, 0, cross_length=CROSS_LENGTH)]
SIZES = {"kv_cache_bytes": 2**22, "max_step_tokens": 160}
_SPARE_BLOCK = 0


class Pair:
    """A sequence is a number, and has its own blocks."""

    def __init__(self, runners, tolerance):
        self.runners, self._tolerance = runners, tolerance
        for runner in runners:
            backend = runner._backend
            assert "by torch" not in backend.arithmetic
            with torch.inference_mode():
                backend._pool[_SPARE_BLOCK] = 255  # NaN
            blocks = [
                x for sequence in (0, 1) for table in _tables(runner, sequence) for x in table
            ]
            runner.forward(StepPlan([], [], [BlockCopy(_SPARE_BLOCK, x, 1) for x in blocks], []))

    def store(self, sequence, seed):
        entries = noise(CROSS_LENGTH, HEARING[1].cached_values_per_token, seed=seed)
        for runner in self.runners:
            runner.store(1, _tables(runner, sequence)[1], entries)

    def step(self, *spans, token_ids=None, shift=0, has_images=False):
        """Each span is a sequence, a start and an end. Only sequence 0 has images."""
        positions = [position for _, start, end in spans for position in range(start, end)]
        rows = list(range(len(positions)))
        images = [ImageRows([0], b"")] if has_images else []
        for runner in self.runners:
            chunks = [_chunk(runner, *span, shift) for span in spans]
            ids = token_ids or [TOKENS[position] for position in positions]
            runner.forward(StepPlan(ids, chunks, [], rows, images=images))
        actual, expected = (runner.logits for runner in self.runners)
        assert all(error < self._tolerance for error in map(relative_error, actual, expected))


def _tables(runner, sequence):
    """For 256 tokens in each of two groups."""
    firsts = (1 + 32 * sequence, 17 + 32 * sequence)
    return [
        list(reversed(range(first, first + -(-256 // group.block_size))))
        for first, group in zip(firsts, runner.traits.groups, strict=True)
    ]


def _chunk(runner, sequence, start, end, shift):
    first, *further = _tables(runner, sequence)
    if sequence:
        return Chunk(start, end - start, first, tuple(further))
    places = tuple([_place(p, n) + shift for p in range(start, end)] for n in (1, 5, 11))
    runs = tuple(run for run in RUNS if start < run[1] <= end)
    return Chunk(start, end - start, first, tuple(further), rope_places=places, two_way_runs=runs)


def _place(position, period):
    start, end = RUNS[1]
    return (
        start + position % period if start <= position < end else position - 100 * (position >= end)
    )


def look_at_images(pair):
    """Only the last three steps are small enough for a graph."""
    pair.step((1, 0, 5), (0, 0, 153))
    pair.step((0, 100, 150), (1, 5, 6))  # after a hit that ends inside a run
    pair.step((1, 6, 7), (0, 145, 151))
    pair.step((0, 151, 152), (1, 7, 9))
    pair.step((0, 152, 153), has_images=True)


def listen(pair):
    """Only the last two steps are small enough for a graph."""
    pair.store(0, seed=1)
    pair.store(1, seed=2)
    pair.step((0, 0, 20), (1, 0, 2))
    pair.step((1, 2, 3), (0, 20, 22))
    pair.store(1, seed=3)
    pair.step((1, 3, 4))


def decode_speech(choose, device, folder, dtype):
    """Six tokens of a tiny Whisper, one at a time, against transformers."""
    tiny_whisper.write_whisper(folder, dtype, d_model=128)
    options = RunnerOptions(folder=folder, kv_cache_bytes=2**23, max_step_tokens=4)
    runner = SpeechRunner(read_config(folder), *choose(options, device))
    assert "attention by torch" not in runner.traits.arithmetic
    samples, token_ids = tiny_whisper.noise(12_000), [*tiny_whisper.PROMPT, 40, 41, 42]
    expected = tiny_whisper.reference_logits(folder, samples, token_ids)
    actual = tiny_whisper.logits_of(runner, samples, token_ids, chunk_size=1)
    assert relative_error(actual, expected) < (0.01 if dtype == torch.float16 else 0.05)

    first, logits = tiny_whisper.FIRST_TIMESTAMP, actual[-1]
    mask = np.full(-(-len(logits) // 32), -1, np.int32)
    (drawn,) = runner.sample(
        [Draw(0, Sampling(temperature=0), mask=mask, first_timestamp_id=first)]
    )
    lowest = first if logits[first:].logsumexp(0) > logits[:first].max() else 0
    assert drawn.token_id == lowest + logits[lowest:].argmax()
