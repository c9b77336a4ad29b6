"""What the families that generate text share: the usual settings, and a stack of layers."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_worker.models.image_feed import ImageFeed
from stanchion_worker.models.rope import RopeParameters, interleaved_axes, rope_frequencies
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.stages import Layers, Stage
from stanchion_worker.models.sublayer import Sublayer, chain, sublayer
from stanchion_worker.operations import AttentionSpec, Linear, Rows, Unary
from stanchion_worker.plan import Window

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
# From hidden states to the results of this rank's heads, and from those back.
Attention = tuple[Unary[Rows], Linear[Rows]]

_EMBEDDING = "model.embed_tokens"


class Decoder(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are config.json's, with transformers' defaults. A family replaces what differs."""

    ALIASES: ClassVar[Mapping[str, str]] = {}  # other keys of config.json, and the fields they set
    RENAMES: ClassVar[Mapping[str, str]] = {}  # patterns in tensors' names, and their replacements
    NORM_OFFSET: ClassVar[float] = 0  # added to the stored weight of a norm
    HAS_PARTIAL_ROPE: ClassVar[bool] = False  # whether its code heeds `partial_rotary_factor`
    HAS_MTP: ClassVar[bool] = False  # whether its checkpoints may hold an `mtp_layer`
    # If its rope has axes for an image's rows and columns, the default `mrope_section`.
    MROPE_SECTION: ClassVar[tuple[int, int, int] | None] = None
    DEEPSTACK: ClassVar[tuple[int, ...]] = ()  # likewise `deepstack_visual_indexes`, if it has any

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    layer_types: list[str] | None = None
    served_length: int = 0  # not config.json's: the context, which the loader fills in
    image_feed: ImageFeed | None = None  # likewise, if the model is to take images

    @classmethod
    def for_model_type(cls, name: object) -> type["Decoder"]:
        """One architecture may have text parts of several types."""
        return cls

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @property
    def logit_scale(self) -> float:
        return 1.0

    @property
    def logit_cap(self) -> float | None:
        return None

    def attention(self, scope: Scope[Rows], index: int) -> Attention[Rows]:
        raise NotImplementedError

    def feed_forward(self, scope: Scope[Rows], index: int) -> Linear[Rows]:
        raise NotImplementedError

    def norm(self, scope: Scope[Rows], name: str) -> Unary[Rows]:
        return scope.rms_norm(name, self.hidden_size, self.rms_norm_eps, self.NORM_OFFSET)

    def layer(self, scope: Scope[Rows], index: int) -> list[Sublayer[Rows]]:
        norms = [self.norm(scope, f"{name}_layernorm") for name in ("input", "post_attention")]
        return [
            sublayer(scope, norms[0], *self.attention(scope.child("self_attn"), index)),
            sublayer(scope, norms[1], None, self.feed_forward(scope.child("mlp"), index)),
        ]

    def mtp_layer(self, scope: Scope[Rows]) -> list[Sublayer[Rows]]:
        """The one for multi-token prediction, which has attention and no recurrent state."""
        return self.layer(scope, self.num_hidden_layers)

    @property
    def last_cut(self) -> int:
        """The last layer with which a stage can begin."""
        return self.num_hidden_layers - 1

    @property
    def layers_read_embedding(self) -> bool:
        return False

    def own_layers(self, scope: Scope[Rows]) -> range:
        return scope.shard.layers(self.num_hidden_layers, self.last_cut)

    def sublayers(self, scope: Scope[Rows]) -> list[Sublayer[Rows]]:
        sublayers = []
        for index in self.own_layers(scope):
            sublayers += self.layer(scope.child(f"model.layers.{index}"), index)
            if self.image_feed and index < self.image_feed.num_deep_layers:
                sublayers.append(self.image_feed.addition(scope.ops, index))
        return sublayers

    def with_images(self, scope: Scope[Rows]) -> Unary[Rows]:
        """Puts a tower's rows among the embeddings, once those are scaled."""
        return scope.ops.collective(self.image_feed.place) if self.image_feed else lambda x: x

    def layers(self, scope: Scope[Rows]) -> Layers[Rows]:
        """This stage's. Those of the last yield only the logit rows."""
        logit_rows = scope.ops.logit_rows if scope.shard.is_last_stage else None
        apply = chain(self.sublayers(scope), logit_rows)
        return lambda hidden, _: apply(hidden)

    def stage(self, scope: Scope[Rows]) -> Stage[Rows]:
        layers, size = self.layers(scope), self.hidden_size
        return Stage(scope, layers, size, passes_embedding=self.layers_read_embedding)

    def hidden_states(
        self, scope: Scope[Rows], embed: Callable[[], Rows] | None = None
    ) -> Callable[[], Rows]:
        """The first stage's result computes them for the logit rows, after the last norm."""
        if scope.shard.stage:
            return self.stage(scope).run_later
        lookup = embed or scope.embedding(_EMBEDDING, (self.vocab_size, self.hidden_size))
        scale, stage = scope.scale(self.embedding_scale), self.stage(scope)
        norm, with_images = self.norm(scope, "model.norm"), self.with_images(scope)
        return lambda: norm(stage.run_first(with_images(scale(lookup()))))

    def build(self, scope: Scope[Rows]) -> Callable[[], Rows]:
        """The first stage's result computes the logits of the current step."""
        if scope.shard.stage:
            return self.hidden_states(scope)
        embed, head = self.ends(scope)
        hidden_states = self.hidden_states(scope, embed)
        return lambda: head(hidden_states())

    def ends(self, scope: Scope[Rows]) -> tuple[Callable[[], Rows], Unary[Rows]]:
        """The embedding, and what makes logits of hidden states.

        Ranks split the output layer by token and the embedding by column, so each reads a tied
        table once for either.
        """
        ops, shape = scope.ops, (self.vocab_size, self.hidden_size)
        if self.tie_word_embeddings and scope.shard.num_ranks == 1:
            embed, head = ops.tied_embedding(scope.projection(_EMBEDDING, shape))
        else:
            rows = scope.shard.part(self.vocab_size)
            head = ops.linear(scope.projection(self.output_module, shape, rows=rows))
            embed = scope.embedding(_EMBEDDING, shape)
        scale, join = scope.scale(self.logit_scale), scope.joined(self.vocab_size)
        cap = ops.soft_cap(self.logit_cap) if self.logit_cap else lambda x: x
        return embed, lambda hidden: join(cap(scale(head(hidden))))

    @property
    def output_module(self) -> str:
        return _EMBEDDING if self.tie_word_embeddings else "lm_head"

    def attention_spec(
        self,
        head_size: int = 0,
        window: int | None = None,
        *,
        rope: RopeParameters | None = None,
        scale: float | None = None,
    ) -> AttentionSpec:
        """Of one layer on all ranks. `dataclasses.replace` gives it a cap or other heads."""
        heads, rope = self.num_attention_heads, rope or (self.sliding_rope if window else self.rope)
        kv_heads = self.num_key_value_heads or heads
        size = head_size or self.head_dim or self.hidden_size // heads
        if heads % kv_heads or size % 2:
            raise StartupError(
                f"config.json gives {heads} heads of size {size} over {kv_heads} KV heads; "
                "the size must be even and the groups equal"
            )
        frequencies = rope_frequencies(rope, size)
        is_whole = 2 * len(frequencies) == size
        if is_whole and rope.gain != 1:
            scale = (scale or size**-0.5) * rope.gain
        section = self.image_feed and self.MROPE_SECTION
        section = section and (rope.mrope_section or section)
        return AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            rope_frequencies=frequencies,
            rope_axes=interleaved_axes(section, len(frequencies)) if section else (),
            rope_gain=1.0 if is_whole else rope.gain,
            custom_scale=scale,
            window=Window(window) if window else None,
        )

    def layer_type(self, index: int, default: str, *others: str) -> str:
        """As `layer_types` lists it, if there is such a list. It must be one of those given."""
        if not self.layer_types:
            return default
        if index >= len(self.layer_types):
            raise StartupError(f"config.json's layer_types lacks layer {index}; list every layer")
        if (kind := self.layer_types[index]) not in (known := {default, *others}):
            raise StartupError(
                f"layer type {kind!r} (layer_types) is not supported; use a model with "
                + " or ".join(sorted(known))
            )
        return kind

    def is_sliding(self, index: int, *, default: bool) -> bool:
        kinds = "full_attention", "sliding_attention"
        return self.layer_type(index, kinds[default], *kinds) == "sliding_attention"

    @property
    def rope(self) -> RopeParameters:
        """That of the layers with full attention.

        A `rope_scaling` that was added to a newer file leaves that file's theta as it is.
        """
        unstated = RopeParameters()
        stated = (each or unstated for each in (self.rope_parameters, self.rope_scaling))
        saved, added = (each.full_attention or each for each in stated)
        rope = saved if added == unstated else added
        rope = msgspec.structs.replace(
            rope, mrope_section=rope.mrope_section or saved.mrope_section
        )
        if rope.partial_rotary_factor is None:
            rope = msgspec.structs.replace(rope, partial_rotary_factor=saved.partial_rotary_factor)
        return self.completed(rope, saved.rope_theta or self.rope_theta)

    @property
    def sliding_rope(self) -> RopeParameters:
        stated = self.rope_parameters and self.rope_parameters.sliding_attention
        return self.completed(stated, self.rope_theta) if stated else self.rope

    def completed(self, rope: RopeParameters, default_theta: float) -> RopeParameters:
        """With all that config.json says of it elsewhere."""
        share = rope.partial_rotary_factor
        share = self.partial_rotary_factor if share is None else share
        if share not in (None, 1) and not self.HAS_PARTIAL_ROPE and rope.kind != "proportional":
            raise StartupError(
                "partial_rotary_factor is not supported in this family; use a model that rotates "
                "whole heads"
            )
        return msgspec.structs.replace(
            rope,
            rope_theta=rope.rope_theta or default_theta,
            partial_rotary_factor=share,
            original_max_position_embeddings=self.original_max_position_embeddings
            or rope.original_max_position_embeddings
            or self.max_position_embeddings,
            max_position_embeddings=self.max_position_embeddings,
            served_length=self.served_length,
        )

    @property
    def num_positions(self) -> int:
        """Models that are stretched with YaRN after training still state their first length."""
        stretched = self.rope.original_max_position_embeddings * self.rope.stretch
        return max(self.max_position_embeddings, int(stretched) if self.rope.kind == "yarn" else 0)
