"""Gemma 4: global layers have wider heads, and the last layers may read earlier ones' caches.

The small models give each layer an embedding of its own, and one model has experts beside its MLPs.
"""

from collections.abc import Callable, Mapping
from typing import ClassVar, Literal

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.attention import Layout, grouped_attention, shared_attention
from stanchion_worker.models.decoder import Attention, Count, Size
from stanchion_worker.models.families.gemma import Gemma, refuse_bidirectional
from stanchion_worker.models.feed_forward import activation_named, gated_mlp, routed_experts
from stanchion_worker.models.rope import RopeParameters
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.stages import Layers
from stanchion_worker.models.sublayer import Sublayer, chain
from stanchion_worker.operations import AttentionSpec, Linear, Rows, Unary
from stanchion_worker.shard import scaled

_ROPE = RopeParameters(
    sliding_attention=RopeParameters(rope_theta=10_000.0),
    full_attention=RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
)


class _Heads(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Gemma4(Gemma, frozen=True):
    ALIASES: ClassVar[Mapping[str, str]] = {"expert_intermediate_size": "moe_intermediate_size"}

    vocab_size: Size = 262_144
    num_hidden_layers: Size = 30
    sliding_window: Size = 512
    rope_parameters: RopeParameters | None = _ROPE
    use_bidirectional_attention: Literal["all", "vision"] | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, _Heads] | None = None  # by index; it replaces the two above
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262_144
    hidden_size_per_layer_input: Count | None = 256
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def window(self, index: int) -> int | None:
        return super().window(index) if index < self.num_hidden_layers - 1 else None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        if self.use_bidirectional_attention == "all":
            refuse_bidirectional()
        spec = self._spec(index)
        if self._shares_cache(index):
            source = self.own_layers(scope).index(self._last_with_cache(spec))
            return shared_attention(scope, self, spec, source)
        layout: Layout = "keys_as_values" if self.attention_k_eq_v and not spec.window else "plain"
        return grouped_attention(scope, self, spec, layout=layout, head_norm="each_and_values")

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        is_wide = self.use_double_wide_mlp and self._shares_cache(index)
        return gated_mlp(scope, self, self.intermediate_size * (2 if is_wide else 1))

    def second_half(self, scope: Scope[Rows], index: int) -> Sublayer[Rows]:
        if not self.enable_moe_block:
            return super().second_half(scope, index)
        ops, mlp = scope.ops, scope.summed(self.feed_forward(scope.child("mlp"), index))
        before, after = (self.norm(scope, f"{x}_feedforward_layernorm") for x in ("pre", "post"))
        after_mlp, experts = self.norm(scope, "post_feedforward_layernorm_1"), self._experts(scope)

        def output(x: Rows, residual: Rows | None = None, /) -> Rows:
            both = after(ops.add(after_mlp(mlp(before(x))), experts(x)))
            return both if residual is None else ops.add(residual, both)

        return Sublayer(lambda x: x, None, output)

    @property
    def last_cut(self) -> int:
        """A layer must be in one stage with the cache that it reads."""
        readers = filter(self._shares_cache, range(self.num_hidden_layers))
        sources = (self._last_with_cache(self._spec(index)) for index in readers)
        return min(sources, default=super().last_cut)

    @property
    def layers_read_embedding(self) -> bool:
        return bool(self.hidden_size_per_layer_input)

    def layers(self, scope: Scope[Rows]) -> Layers[Rows]:
        ops, last, own = scope.ops, self.num_hidden_layers - 1, self.own_layers(scope)
        own_inputs = self._own_inputs(scope, own) if self.layers_read_embedding else None
        layers = []
        for index in own:
            child = scope.child(f"model.layers.{index}")
            halves = chain(self.layer(child, index), ops.logit_rows if index == last else None)
            take_in = self._own_input(child, index, own) if own_inputs else lambda x, _: x
            layers.append((halves, take_in, scope.scale(float(child.tensor("layer_scalar", 1)))))

        def apply(hidden: Rows, embedded: Rows) -> Rows:
            inputs = own_inputs(embedded) if own_inputs else hidden
            for halves, take_in, scale in layers:
                hidden = scale(take_in(halves(hidden), inputs))
            return hidden

        return apply

    def _spec(self, index: int) -> AttentionSpec:
        window = self.window(index)
        if self.per_layer_config is not None:
            listed = {key.lstrip("0") or "0": x for key, x in self.per_layer_config.items()}
            heads = listed.get(str(index), _Heads())
        elif window:
            heads = _Heads()
        else:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = _Heads(self.global_head_dim, count)
        own = msgspec.structs.replace(
            self, num_key_value_heads=heads.num_key_value_heads or self.num_key_value_heads
        )
        return own.attention_spec(heads.head_dim or 0, window, scale=1.0)

    def _shares_cache(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def _last_with_cache(self, spec: AttentionSpec) -> int:
        for index in reversed(range(self.num_hidden_layers - self.num_kv_shared_layers)):
            if self._spec(index) == spec:
                return index
        raise StartupError(
            f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves a layer no earlier "
            "one of its kind to read; take config.json from the same model as the weights"
        )

    def _experts(self, scope: Scope[Rows]) -> Unary[Rows]:
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise StartupError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size; "
                "give all three in config.json"
            )
        mixture = routed_experts(
            *(scope, self, self.num_experts, self.moe_intermediate_size),
            router_name="router.proj",
            num_chosen=self.top_k_experts,
            normalises=True,
            expert_gains=scope.tensor("router.per_expert_scale", self.num_experts),
        )
        weight = scope.tensor("router.scale", self.hidden_size) * self.hidden_size**-0.5
        for_router = scope.ops.rms_norm(weight, self.rms_norm_eps)
        before, after = (self.norm(scope, f"{x}_feedforward_layernorm_2") for x in ("pre", "post"))
        summed = scope.summed(lambda x, residual=None: mixture(before(x), routed_on=for_router(x)))
        return lambda x: after(summed(x))

    def _own_inputs(self, scope: Scope[Rows], layers: range) -> Unary[Rows]:
        """From the embedding to these layers' own inputs, side by side."""
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise StartupError(
                "a vocab_size_per_layer_input below vocab_size is not supported; use a model "
                "whose layers have an embedding for every token"
            )
        ops, size, model = scope.ops, self.hidden_size_per_layer_input or 0, scope.child("model")
        width, own = self.num_hidden_layers * size, scaled(layers, size)
        table = self.vocab_size_per_layer_input, width
        embed = model.embedding("embed_tokens_per_layer", table, own)
        # Every stage has all of this small matrix, since its rounding depends on all its rows.
        shape, rows = (width, self.hidden_size), scope.shard.part(width)
        project = ops.linear(model.projection("per_layer_model_projection", shape, rows=rows))
        norms = [model.norm("per_layer_projection_norm", size)] * len(layers)
        join, normalise = scope.joined(width), ops.slice_norms(norms, self.rms_norm_eps)
        pick = ops.columns(own) if len(own) < width else lambda x: x
        down, up, mean = (ops.scale(x) for x in (self.hidden_size**-0.5, size**0.5, 0.5**0.5))
        return lambda x: mean(ops.add(normalise(down(pick(join(project(x))))), up(embed())))

    def _own_input(
        self, scope: Scope[Rows], index: int, layers: range
    ) -> Callable[[Rows, Rows], Rows]:
        """Adds a layer's own input to the hidden states. It is small, so no rank splits it."""
        ops, size = scope.ops, self.hidden_size_per_layer_input or 0
        gate = ops.linear(scope.projection("per_layer_input_gate", (size, self.hidden_size)))
        widen = ops.linear(scope.projection("per_layer_projection", (self.hidden_size, size)))
        activate = ops.activation(activation_named(self.hidden_act))
        place = layers.index(index)
        pick = ops.columns(range(place * size, (place + 1) * size))
        norm = self.norm(scope, "post_per_layer_input_norm")

        def take_in(hidden: Rows, inputs: Rows) -> Rows:
            own = pick(inputs)
            if index == self.num_hidden_layers - 1:
                own = ops.logit_rows(own)
            return ops.add(hidden, norm(widen(ops.multiply(activate(gate(hidden)), own))))

        return take_in
