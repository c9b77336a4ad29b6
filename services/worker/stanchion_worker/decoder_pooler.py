"""Runs a decoder without its output layer, and makes a vector of a sequence's last hidden state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.models.decoder import Decoder
from stanchion_worker.models.encoder import host_linear
from stanchion_worker.models.loading import family_spec
from stanchion_worker.models.pooling_model import PoolingModel, TokenScore
from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Unary
from stanchion_worker.runner import RunnerOptions


class DecoderPooler(ModelRunner):
    """Its logits are hidden states. The head runs on the host in float32, as an encoder's does."""

    def __init__(
        self,
        model: PoolingModel,
        options: RunnerOptions,
        make_backend: Callable[[Geometry], Backend[Any]],
    ) -> None:
        def build(family: Decoder, scope: Scope[Any]) -> Callable[[], Any]:
            self._head = _read_head(model, family, scope)
            return family.hidden_states(scope)

        assert isinstance(model.family, Decoder)
        super().__init__(options, make_backend, family_spec(options, model.family, build))

    @torch.inference_mode()
    def vectors(self) -> list[NDArray[np.float32]]:
        """For each logit row of the last step, before any activation."""
        with classified_errors(self.logits.device):
            hidden = self.logits.float().cpu()
        # One row at a time, at an aligned address: torch's products depend on both.
        return [self._head(row.clone()).numpy() for row in hidden]


def _read_head(model: PoolingModel, family: Decoder, scope: Scope[Any]) -> Unary[Tensor]:
    weights = scope.weights
    if model.traits.task == "embed":
        return lambda hidden: hidden
    if model.token_score:
        return _token_head(model.token_score, family, scope)
    if "score.weight" not in weights.source:
        raise StartupError(
            f"{weights.source.path} has no classifier (score.weight); to score by a causal model's "
            'tokens, give --hf-overrides \'{"classifier_from_token": ["no", "yes"]}\''
        )
    shape = model.traits.width, family.hidden_size
    return host_linear(weights, "score", shape, has_bias="score.bias" in weights.source)


def _token_head(score: TokenScore, family: Decoder, scope: Scope[Any]) -> Unary[Tensor]:
    if not all(0 <= token_id < family.vocab_size for token_id in score.token_ids):
        raise StartupError(
            f"The score is of the tokens {list(score.token_ids)}, but the model's ids are from 0 "
            f"to {family.vocab_size - 1}"
        )
    shape = family.vocab_size, family.hidden_size
    rows = scope.projection(family.output_module, shape, rows=score.token_ids).weight
    weight, cap = rows.dequantised(torch.float32), family.logit_cap

    def head(hidden: Tensor) -> Tensor:
        logits = functional.linear(hidden, weight) * family.logit_scale
        if cap:
            logits = cap * (logits / cap).tanh()
        return logits.diff() if score.is_contrast else logits

    return head
