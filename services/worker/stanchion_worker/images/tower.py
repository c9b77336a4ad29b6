"""transformers' vision tower and connector, run on one image at a time on a backend of its own."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, assert_never, cast

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.builtin import choose_backend
from stanchion_worker.backends.device_errors import classified_errors
from stanchion_worker.images.pacing import MAX_ROWS, Pacer, PausingTorch
from stanchion_worker.images.tower_attention import TowerAttention
from stanchion_worker.images.tower_layers import TowerLayers
from stanchion_worker.images.tower_weights import TowerWeights
from stanchion_worker.images.vision_families import VisionFamily
from stanchion_worker.runner import BuiltinBackend, RunnerOptions
from stanchion_worker.towers import Pause

_OPERATIONS = frozenset({"linear", "activation", "layer_norm", "rms_norm"})
_LEAST_BYTES = 256 * 2**20  # for a piece of an MLP, and the libraries' own
_BYTES_PER_VALUE = 40  # of the hidden states: queries, keys, values and rope's float32 copies


class Tower:
    def __init__(self, family: VisionFamily, backend_name: str, options: RunnerOptions) -> None:
        self._inputs = family.inputs
        # Rounding at load is for the text model. A tower is small, and has large outliers.
        keeps = options.quantization if options.quantization == "int16" else None
        options, make_backend = choose_backend(
            cast(BuiltinBackend, backend_name), replace(options, quantization=keeps)
        )
        weights = TowerWeights(options.folder, options.dtype)
        geometry = Geometry(
            layers=(),
            weight_dtype=weights.dtype,
            context_length=MAX_ROWS,
            max_step_tokens=MAX_ROWS,
            is_static=False,
            operations=_OPERATIONS | weights.operations,
        )
        backend = make_backend(geometry)
        self.device = backend.device
        if self.device.type != "cpu":  # each thread has a current device of its own
            self.device = torch.device(self.device.type, self._runtime.current_device())
        self._dtype = torch.float32 if self.device.type == "cpu" else weights.dtype
        self._pacer = Pacer(self.device, options.num_threads)
        self._model = weights.model
        with classified_errors(self.device):
            self._layers = TowerLayers(weights, backend, self._pacer)
            for parameter in self._model.parameters():
                parameter.data = parameter.data.to(self._dtype)  # buffers, as rope's, keep theirs
            self._model.to(self.device)
        attention = TowerAttention(backend, self._pacer)
        attention.serve(self._model)
        self.arithmetic = f"{backend.arithmetic}, {attention.arithmetic}"

    def workspace_bytes(self, max_pixels: int | None) -> int:
        """Of an accelerator's memory, for so many pixels or else for one tile."""
        if self.device.type == "cpu":
            return 0
        config = self._model.config.vision_config
        num_patches = (max_pixels or config.image_size**2) // config.patch_size**2
        return int(_LEAST_BYTES + num_patches * config.hidden_size * _BYTES_PER_VALUE)

    @torch.inference_mode()
    def encode(
        self, prepared: bytes, adapter: LoadedAdapter | None, pause: Pause
    ) -> NDArray[np.float32]:
        if self.device.type != "cpu":
            self._runtime.set_device(self.device)
        self._pacer.pause = pause
        may_be_large = self.device.type == "cpu" and self._inputs in ("patches", "whole")
        with classified_errors(self.device), PausingTorch(pause) if may_be_large else nullcontext():
            self._layers.adapt(adapter.tower_updates if adapter else {})
            parts = self._parts(safetensors.numpy.load(prepared))
            return torch.cat([self._rows(*part).float().cpu() for part in parts]).numpy()

    @property
    def _runtime(self) -> Any:
        return torch.get_device_module(self.device)

    def _parts(self, tensors: dict[str, NDArray[Any]]) -> Iterator[tuple[Tensor, ...]]:
        """The arguments of each call of the tower."""
        pixels = tensors["pixels"]

        def floats(part: NDArray[np.uint8]) -> Tensor:
            """Its second axis begins with the colours."""
            colours = part.reshape(len(part), 3, -1)
            values = np.empty(colours.shape, np.float32)
            for colour, levels in enumerate(tensors["levels"]):
                values[:, colour] = levels[colours[:, colour]]
                self._pacer.rest()
            return torch.from_numpy(values).view(part.shape).to(self.device, self._dtype)

        match self._inputs:
            case "tiles":
                yield from ((floats(tile[None])[None],) for tile in pixels[0])
            case "crops":
                yield from ((floats(crop[None]),) for crop in pixels)
            case "patches":
                yield floats(pixels), torch.tensor(tensors["shape"], device=self.device)
            case "whole":
                yield floats(pixels), torch.tensor([pixels.shape[2:]])
            case _:
                assert_never(self._inputs)

    def _rows(self, *inputs: Tensor) -> Tensor:
        features = self._model.get_image_features(*inputs, return_dict=True)
        deeper = features.get("deepstack_features") or ()
        return torch.cat([each[0] for each in (features.pooler_output, *deeper)], dim=1)
