"""DeepSeek's way with experts, which GLM shares: some are routed by groups, and some always run."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from stanchion_worker.models.decoder import Count, Decoder, Size
from stanchion_worker.models.feed_forward import gated_mlp, routed_experts, with_shared_expert
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Linear, Rows


class DeepseekMoe(Decoder, frozen=True):
    """The defaults are DeepSeek-V3's."""

    ALIASES: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("num_local_experts", "num_experts"), "n_routed_experts"
    )

    n_routed_experts: Count | None = 256
    n_shared_experts: Count | None = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    first_k_dense_replace: Count = 3
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def groups(self) -> dict[str, Any]:
        """Fields of `Router`."""
        return {"num_groups": self.n_group or 1, "num_chosen_groups": self.topk_group or 1}

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        count, size = self.n_routed_experts, self.moe_intermediate_size
        if self.is_dense(index) or not count:
            return gated_mlp(scope, self, self.intermediate_size)
        is_sigmoid = self.scoring_func == "sigmoid"
        routed = routed_experts(
            *(scope, self, count, size),
            num_chosen=self.num_experts_per_tok,
            is_sigmoid=is_sigmoid,
            choice_bias=scope.tensor("gate.e_score_correction_bias", count) if is_sigmoid else None,
            normalises=bool(self.norm_topk_prob),
            gain=self.routed_scaling_factor,
            **self.groups(),
        )
        if not self.n_shared_experts:
            return routed
        shared = gated_mlp(scope.child("shared_experts"), self, self.n_shared_experts * size)
        return with_shared_expert(routed, shared)
