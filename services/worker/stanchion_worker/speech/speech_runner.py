"""Whisper as a `Runner` of its decoder, and as the `SpeechEncoder` that fills its cross group."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.models.dry_run import DryRun
from stanchion_worker.models.scope import Scope
from stanchion_worker.models.spec import ModelSpec, context_length
from stanchion_worker.plan import Draw, DrawFailure, Sample
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.speech.timestamp_choice import settled
from stanchion_worker.speech.whisper import EMBEDDING, build_decoder
from stanchion_worker.speech.whisper_config import WhisperConfig
from stanchion_worker.speech.window_encoder import WindowEncoder
from stanchion_worker.towers import Pause
from stanchion_worker.weights.int4 import Int4Reader
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.registry import open_weights


class SpeechRunner(ModelRunner):
    def __init__(
        self,
        config: WhisperConfig,
        options: RunnerOptions,
        make_backend: Callable[[Geometry], Backend[Any]],
    ) -> None:
        length = context_length(config.max_target_positions, options.max_model_len)
        specify = partial(_specify, config, _open_weights(config, options), length)
        # The encoder first, since the pool takes the memory that is left.
        self._encoder = WindowEncoder(config, options, make_backend, specify)
        spec = specify(partial(build_decoder, config))
        # A prompt's token skips the output layer, but attends to all of the window.
        num_keys = 2 * config.decoder_layers * config.max_source_positions
        work = spec.multiplications_per_token + (num_keys - config.vocab_size) * config.d_model
        arithmetic = *spec.arithmetic, f"encoder by {self._encoder.arithmetic}"
        spec = replace(spec, multiplications_per_token=work, arithmetic=arithmetic)
        super().__init__(options, make_backend, spec)

    def encode(self, samples: bytes, block_table: list[int], pause: Pause) -> None:
        def store(layer: int, keys_and_values: Tensor) -> None:
            self.store(layer, block_table, keys_and_values)

        self._encoder.run(samples, store, pause)

    def sample(self, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        if any(draw.first_timestamp_id is not None for draw in draws):
            with classified_errors(self.logits.device):
                logits: NDArray[np.float32] = self.logits.cpu().numpy()
            draws = [settled(draw, logits[draw.row]) for draw in draws]
        return super().sample(draws)


def _open_weights(config: WhisperConfig, options: RunnerOptions) -> WeightReader:
    weights = open_weights(options.folder, options.dtype, options.quantization, options.num_threads)
    if isinstance(weights, Int4Reader):
        return replace(
            weights, output_module=EMBEDDING if config.tie_word_embeddings else "proj_out"
        )
    return weights


def _specify(
    config: WhisperConfig,
    weights: WeightReader,
    length: int,
    build: Callable[[Scope[Any]], Callable[[], Any]],
) -> ModelSpec:
    scope: Scope[Any] = Scope(needs := DryRun(), weights)
    build(scope)()
    return ModelSpec(
        layers=tuple(scope.layers),
        weight_dtype=weights.dtype,
        vocab_size=config.vocab_size,
        context_length=length,
        arithmetic=weights.arithmetic,
        num_weights=needs.num_weights,
        packed_bytes=needs.packed_bytes,
        num_looked_up=needs.num_looked_up,
        multiplications_per_token=needs.num_multiplications,
        is_static=True,
        operations={*needs.operations, "sample"},
        build=lambda ops: build(Scope(ops, weights)),
    )
