"""Mistral: Llama with a sliding window."""

from stanchion_worker.models.decoder import Count, Size
from stanchion_worker.models.families.llama import Llama


class Mistral(Llama, frozen=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Count | None = 4096

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.is_sliding(index, default=True) else None
