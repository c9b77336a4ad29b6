"""Llama: grouped queries, rope and a gated MLP in every layer."""

from stanchion_worker.models.attention import grouped_attention
from stanchion_worker.models.decoder import Attention, Decoder
from stanchion_worker.models.feed_forward import gated_mlp
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows


class Llama(Decoder, frozen=True):
    def window(self, index: int) -> int | None:
        return None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        return grouped_attention(scope, self, self.attention_spec(window=self.window(index)))

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return gated_mlp(scope, self, self.intermediate_size)
