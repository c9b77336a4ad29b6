"""A checkpoint's multi-token prediction (MTP) layer, built beside the model that it guesses for.

At position `p` it takes the model's hidden state there, after the last norm, and the token at
`p + 1`, and predicts the token at `p + 2`. To guess further it takes its own result in place of the
model's. It shares the embedding and the output layer, and is one more layer in the model's blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

from stanchion_shared.errors import StartupError
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.hidden_relay import HiddenRelay
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.stages import Stage
from stanchion_worker.models.sublayer import chain
from stanchion_worker.operations import Rows


class _Modules(NamedTuple):
    layer: str
    token_norm: str
    hidden_norm: str
    merge: str  # a product of the token's embedding and the hidden state, side by side
    last_norm: str


def build_with_mtp(relay: HiddenRelay, family: Decoder, scope: Scope[Rows]) -> Callable[[], Rows]:
    """Like `Decoder.build`, but a step runs either the model or the layer, as `relay` says."""
    modules, ops = _find_modules(family, scope), scope.ops
    layers = chain(family.sublayers(scope))
    stage = Stage(scope, lambda x, _: layers(x), family.hidden_size, returns_all_rows=True)
    if scope.shard.stage:  # the first has the layer, and runs its steps alone
        return stage.run_later
    (embed, head), norm = family.ends(scope), family.norm(scope, "model.norm")
    merge, mtp_norm = _merge(family, scope, modules), family.norm(scope, modules.last_norm)
    mtp_layer = chain(family.mtp_layer(scope.child(modules.layer)), ops.logit_rows)
    keep, recall = ops.collective(relay.keep), ops.given_rows(relay.recall, family.hidden_size)
    with_images = family.with_images(scope)
    hidden_states = ops.either(
        lambda: relay.is_mtp_step,
        lambda: keep(mtp_norm(mtp_layer(merge(embed(), recall())))),
        lambda: ops.logit_rows(keep(norm(stage.run_first(with_images(embed()))))),
    )
    return lambda: head(hidden_states())


def _find_modules(family: Decoder, scope: Scope[Rows]) -> _Modules:
    """By the tensors: Qwen3-Next's config.json is silent, and a converted one often overstates."""
    following = f"model.layers.{family.num_hidden_layers}"
    parts = "enorm", "hnorm", "eh_proj", "shared_head.norm"
    qwen_parts = "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
    layouts = [
        _Modules(following, *(f"{following}.{part}" for part in parts)),  # GGUF's, in any family
        *(_Modules(*(f"{root}.{part}" for part in qwen_parts)) for root in ("mtp", "model.mtp")),
    ]
    source = scope.weights.source
    if found := next((each for each in layouts if source.matrix(each.merge)), None):
        return found
    raise StartupError(
        f"{source.path} has no layer for multi-token prediction (mtp), which converters and "
        "quantisers often leave out; use a checkpoint that has it, or another method in "
        "--speculative-config"
    )


def _merge(family: Decoder, scope: Scope[Rows], modules: _Modules) -> Callable[[Rows, Rows], Rows]:
    """As a product for each half of the input. Ranks split the outputs."""
    size = family.hidden_size
    shape, own = (size, 2 * size), scope.shard.part(size)
    of_token, of_hidden = (
        scope.ops.linear(scope.projection(modules.merge, shape, rows=own, columns=half))
        for half in (range(size), range(size, 2 * size))
    )
    token_norm = family.norm(scope, modules.token_norm)
    hidden_norm, join = family.norm(scope, modules.hidden_norm), scope.joined(size)
    return lambda token, hidden: join(of_token(token_norm(token), of_hidden(hidden_norm(hidden))))
