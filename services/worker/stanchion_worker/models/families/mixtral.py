"""Mixtral: Mistral with experts in every layer."""

from collections.abc import Mapping
from typing import ClassVar

from stanchion_worker.models.decoder import Count, Size
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.feed_forward import routed_experts
from stanchion_worker.models.mlp_layout import NUMBERED
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows


class Mixtral(Llama, frozen=True):
    ALIASES: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    RENAMES: ClassVar[Mapping[str, str]] = {r"\.block_sparse_moe\.": ".mlp."}

    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    sliding_window: Count | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def window(self, index: int) -> int | None:
        return self.sliding_window

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        return routed_experts(
            *(scope, self, self.num_local_experts, self.intermediate_size, NUMBERED),
            num_chosen=self.num_experts_per_tok,
            normalises=True,
        )
