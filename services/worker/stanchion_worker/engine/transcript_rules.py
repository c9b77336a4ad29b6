"""Which tokens may come next in Whisper's transcript, given only those before.

With timestamps a transcript is segments of `start, text, end`, whose times never go back.
"""

from functools import lru_cache

import numpy as np

from stanchion_shared.wire.speech import SpeechTraits
from stanchion_worker.constraints.masks import pack
from stanchion_worker.plan import TokenMask


class TranscriptRules:
    def __init__(self, traits: SpeechTraits, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self.first_timestamp_id = traits.no_timestamps_id + 1
        self._traits = traits
        self._vocab_size = vocab_size
        self._end_id = min(eos_ids, default=traits.start_id)  # text comes before it
        self._mask = lru_cache(maxsize=256)(self._make_mask)

    def mask(self, output_ids: list[int], has_timestamps: bool) -> TokenMask:
        size, first = self._vocab_size, self.first_timestamp_id
        if not has_timestamps:
            return self._mask(not output_ids, range(first), range(first, size))
        if not output_ids:
            latest = self._traits.max_first_timestamp
            return self._mask(
                True, range(0), range(first, size if latest is None else first + latest + 1)
            )
        others = range(self._traits.no_timestamps_id)
        if output_ids[-1] < first:  # within a segment, which cannot end where it starts
            start = next((x for x in reversed(output_ids) if x >= first), first)
            return self._mask(False, others, range(start + 1, size))
        if len(output_ids) == 1 or output_ids[-2] >= first:  # a segment has just started
            return self._mask(False, others, range(0))
        return self._mask(False, others[self._end_id :], range(output_ids[-1], size))

    def _make_mask(self, is_first: bool, *allowed: range) -> TokenMask:
        is_allowed = np.zeros(self._vocab_size, bool)
        for run in allowed:
            is_allowed[run.start : run.stop] = True
        is_allowed[list(self._traits.suppressed_ids)] = False
        if is_first:
            is_allowed[list(self._traits.first_suppressed_ids)] = False
        return pack(is_allowed)
