"""MPNet: RoBERTa without token types, and with a learnt bias on scores by the tokens' distance."""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch

from stanchion_worker.models.families.bert import Roberta
from stanchion_worker.operations import BidirectionalSpec
from stanchion_worker.weights.reader import WeightReader

# Each direction has 16 buckets: one for each of the least distances, then ever wider ones.
_NUM_EXACT = _NUM_WIDE = 8
_FARTHEST = 128


class MPNet(Roberta, frozen=True, kw_only=True):
    RENAMES: ClassVar[Mapping[str, str]] = {
        r"^mpnet\.": "",
        r"\.attn\.q\.": ".self.query.",
        r"\.attn\.k\.": ".self.key.",
        r"\.attn\.v\.": ".self.value.",
        r"\.attn\.o\.": ".output.dense.",
        r"\.attention\.LayerNorm\.": ".attention.output.LayerNorm.",
    }

    type_vocab_size: Literal[0] = 0
    pad_token_id: Literal[1] = 1
    relative_attention_num_buckets: Literal[32] = 32

    def attention_spec(self, weights: WeightReader) -> BidirectionalSpec:
        shape = self.relative_attention_num_buckets, self.num_attention_heads
        by_bucket = weights.tensor("encoder.relative_attention_bias.weight", shape)
        offsets = torch.arange(-_FARTHEST, _FARTHEST + 1)
        distances = offsets.abs()
        # In float32, as in training: 16, 32 and 64 lie on the edge between two buckets.
        share = (distances.clamp(min=_NUM_EXACT) / _NUM_EXACT).log() / math.log(
            _FARTHEST / _NUM_EXACT
        )
        widths = (share * _NUM_WIDE).long().clamp(max=_NUM_WIDE - 1)
        buckets = distances.clamp(max=_NUM_EXACT) + widths + (offsets > 0) * len(by_bucket) // 2
        return BidirectionalSpec(
            num_heads=self.num_attention_heads, distance_bias=by_bucket[buckets].T.contiguous()
        )
