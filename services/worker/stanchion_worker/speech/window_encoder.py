"""Runs Whisper's encoder over a window of audio, on a backend instance of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.speech import AudioWindow
from stanchion_worker.backends.base import Backend, Geometry
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.backends.memory_budget import check_weights_fit
from stanchion_worker.models.spec import ModelSpec
from stanchion_worker.plan import Chunk, StepPlan
from stanchion_worker.runner import RunnerOptions, StepTooLargeError
from stanchion_worker.speech.log_mel import LogMel
from stanchion_worker.speech.whisper import TAPS, build_encoder
from stanchion_worker.speech.whisper_config import FRAMES_PER_ROW, WhisperConfig
from stanchion_worker.towers import Pause

Store = Callable[[int, Tensor], None]  # takes a layer's number, and its keys and values


class WindowEncoder:
    def __init__(
        self,
        config: WhisperConfig,
        options: RunnerOptions,
        make_backend: Callable[[Geometry], Backend[Any]],
        specify: Callable[[Callable[..., Callable[[], Any]]], ModelSpec],
    ) -> None:
        """`specify` describes the model that a function builds in a scope."""
        spec, num_rows = specify(partial(build_encoder, config, self)), config.max_source_positions
        geometry = Geometry(
            layers=(),
            weight_dtype=spec.weight_dtype,
            context_length=num_rows,
            max_step_tokens=num_rows,
            operations=spec.operations - {"sample"},
        )
        backend = make_backend(geometry)
        self.arithmetic, self._device = backend.arithmetic, backend.device
        self._log_mel = LogMel(config)
        self._plan = StepPlan([0] * num_rows, [Chunk(0, num_rows, [])], [], [])
        weight_bytes = spec.weight_bytes(backend.float_bytes)
        check_weights_fit(weight_bytes, backend.device, options, spec.packed_bytes > 0)
        try:
            with classified_errors(backend.device):
                self._run = backend.prepare(spec.build(backend), 0)
            if backend.device.type != "cpu":
                # Torch's allocator keeps what this takes, so the KV pool will leave it.
                self.run(msgspec.msgpack.encode(AudioWindow(b"")), lambda *_: None, lambda: None)
        except StepTooLargeError as error:
            raise StartupError(
                f"the {backend.device.type} device ran out of memory while the encoder was "
                "loading; free some, or use a smaller model"
            ) from error

    def run(self, window: bytes, store: Store, pause: Pause) -> None:
        features = torch.from_numpy(self._log_mel(window))
        self._features = functional.pad(features, (0, 0, TAPS // 2, TAPS // 2))
        self._store, self._pause = store, pause
        with classified_errors(self._device):
            self._run(self._plan)

    def frames(self, parity: int) -> Tensor:
        return self._features[parity:].unfold(0, TAPS, FRAMES_PER_ROW).mT.flatten(1)

    def pause(self) -> None:
        torch.get_device_module(self._device).synchronize()
        self._pause()

    def store(self, layer: int, keys_and_values: Tensor) -> None:
        self._store(layer, keys_and_values.float())
