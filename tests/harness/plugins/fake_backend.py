"""Backends without a model, found by entry point as any plug-in is.

`FakeRunner` keeps a real paged cache of digests, so its tokens are right only if every block is
read, copied and shared as it should be. Certain prompt tokens make it misbehave.
"""

import ctypes
import json
import os
import signal
import time
from pathlib import Path

import numpy as np

from stanchion_shared.wire.sequences import TokenLogprobs
from stanchion_worker.constraints.masks import unpack
from stanchion_worker.plan import DrawFailure, Sample
from stanchion_worker.runner import DeviceError, RunnerTraits

# Control tokens of SmolLM2, which the fake never generates.
RAISE, NAN, CRASH, HANG_ONCE, DEVICE_ERROR_ONCE, SLEEP, HOLD_GIL = range(3, 10)
FIRST_ORDINARY = 17
LONG_STEP_S = 8
BYTES_PER_TOKEN = 1024


class NullRunner:
    """Computes nothing, to show what everything around the model costs."""

    def __init__(self, options):
        block_size = options.block_size or 16
        self.traits = RunnerTraits(
            backend="fake",
            arithmetic="none",
            vocab_size=json.loads((options.folder / "config.json").read_text())["vocab_size"],
            context_length=options.max_model_len or 8192,
            block_size=block_size,
            num_blocks=(options.kv_cache_bytes or 1 << 29) // BYTES_PER_TOKEN // block_size,
            context_per_token=3000,
        )

    def forward(self, plan):
        pass

    def sample(self, draws):
        return [Sample(1000 + (draw.sampling.seed + draw.position) % 30000) for draw in draws]


class FakeRunner(NullRunner):
    def __init__(self, options=None, traits=None):
        if traits is None:
            super().__init__(options)
        else:
            self.traits = traits
        self.step_s = float(os.environ.get("FAKE_STEP_S", 0))
        self.cache = {}  # (block, offset) -> a digest of the tokens up to there
        self.rows = []
        self.num_computed_tokens = 0

    def forward(self, plan):
        self._misbehave(plan.token_ids)
        time.sleep(self.step_s)
        size, digests, tokens = self.traits.block_size, [], iter(plan.token_ids)
        for copy in plan.copies:
            for offset in range(copy.num_tokens):
                self.cache[copy.destination, offset] = self.cache[copy.source, offset]
        for chunk in plan.chunks:
            end = chunk.start + chunk.num_tokens
            slots = [(chunk.block_table[p // size], p % size) for p in range(end)]
            digest = sum(self.cache[slot] for slot in slots[: chunk.start])
            for slot in slots[chunk.start :]:
                token_id = next(tokens)
                self.cache[slot] = hash((digest, token_id))
                digest += self.cache[slot]
                digests.append((digest, token_id))
        self.rows = [digests[row] for row in plan.logit_rows]
        self.num_computed_tokens += len(plan.token_ids)

    def sample(self, draws):
        return [self._draw(draw, *self.rows[draw.row]) for draw in draws]

    def _draw(self, draw, digest, last_token_id):
        if last_token_id == NAN:
            return DrawFailure("the logits hold NaN")
        counts = sum(hash(item) for item in draw.output_counts.items())
        value = hash((digest, draw.sampling.seed, draw.choice, draw.position, counts))
        if draw.given_token_id is not None:
            token_id = draw.given_token_id
        else:
            token_id = self._choose(draw, value)
        wants_logprobs = draw.sampling.num_top_logprobs is not None
        return Sample(
            token_id, TokenLogprobs(-(digest % 1000) / 100, []) if wants_logprobs else None
        )

    def _choose(self, draw, value):
        if draw.sampling.logit_bias and draw.mask is None:
            favoured = sorted(draw.sampling.logit_bias)
            return favoured[value % len(favoured)]
        if draw.mask is None:
            return FIRST_ORDINARY + value % (self.traits.vocab_size - FIRST_ORDINARY)
        allowed = np.flatnonzero(unpack(draw.mask, self.traits.vocab_size))
        allowed = allowed[(allowed < RAISE) | (allowed >= FIRST_ORDINARY)]
        favoured = np.intersect1d(allowed, list(draw.sampling.logit_bias)).astype(int)
        choices = favoured if len(favoured) else allowed
        return int(choices[value % len(choices)])

    def _misbehave(self, token_ids):
        if RAISE in token_ids:
            raise RuntimeError("a kernel refused its input")
        if CRASH in token_ids:
            os.kill(os.getpid(), signal.SIGKILL)
        if HANG_ONCE in token_ids and _first_time("hang"):
            time.sleep(3600)
        if DEVICE_ERROR_ONCE in token_ids and _first_time("device-error"):
            raise DeviceError("an illegal memory access was encountered")
        if SLEEP in token_ids:
            time.sleep(LONG_STEP_S)
        if HOLD_GIL in token_ids:
            ctypes.PyDLL(None).sleep(LONG_STEP_S)


def _first_time(name):
    marker = Path(os.environ["FAKE_STATE_DIR"]) / name
    is_first = not marker.exists()
    marker.touch()
    return is_first
