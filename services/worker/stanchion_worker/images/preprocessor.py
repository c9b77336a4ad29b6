"""Runs transformers' processor on a picture, for its text in the prompt and its tower's inputs.

Pixels stay bytes, a quarter of the size, and come with a table of what the processor's rescaling
and normalising make of each byte in each colour. The tensors are `pixels`, `levels` and, for some
families, `shape`.
"""

import hashlib
import importlib
import json
import pkgutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tokenizers
import transformers
from numpy.typing import NDArray
from PIL import Image

from stanchion_shared.errors import StartupError, bad_request
from stanchion_shared.process.imports import hidden
from stanchion_shared.wire.images import ImageLayout
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.checkpoint.tokenizer_files import read_added_tokens, read_special_tokens
from stanchion_worker.images.image_jobs import Prepared
from stanchion_worker.images.vision_families import (
    IMAGE_PROCESSOR_FILE,
    PROCESSOR_FILE,
    vision_family,
)

_RAW = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_tensors": None}
_PIXEL_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen's `size`
_PIXTRAL = "transformers.models.pixtral.image_processing_"


class Preprocessor:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        """`options` are among those of the family."""
        family = vision_family(read_json(folder / "config.json"))
        assert family
        saved = read_json(folder / PROCESSOR_FILE)
        of_images = saved.pop("image_processor", None) or read_json(folder / IMAGE_PROCESSOR_FILE)
        if not of_images:
            raise StartupError(f"it has no {IMAGE_PROCESSOR_FILE}")
        self.chat_template = saved.pop("chat_template", None)
        saved.pop("video_processor", None)
        self._images = _class_named(family.image_processor).from_dict(of_images)
        self._inputs = family.inputs
        added_tokens = {token["content"]: token["id"] for token in read_added_tokens(folder)}
        tokenizer = _tokenizer_of(list(added_tokens), read_special_tokens(folder))
        self._processor = _without_video(_class_named(family.processor)).from_dict(
            saved, image_processor=self._images, tokenizer=tokenizer
        )
        self.placeholder: str = self._processor.image_token
        self._token: str = tokenizer.image_token if family.is_two_way else self.placeholder
        if lacking := {self.placeholder, self._token} - added_tokens.keys():
            raise StartupError(f"its tokenizer has no token {min(lacking)}")
        self.token_id: int = added_tokens[self._token]
        self._options = self._with_size(options)
        settings = [family.processor, saved, of_images, options]
        self.digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()

    @property
    def max_pixels(self) -> int | None:
        """In one call of the tower, unless that is always given a tile of its own size."""
        size = dict(self._options.get("size", self._images.size))
        match self._inputs:
            case "patches":
                return int(size["longest_edge"])
            case "whole":
                return int(max(size.values()) ** 2)
        return None

    def prepare(self, picture: Image.Image) -> Prepared:
        try:
            made = self._processor(
                images=[[picture]],
                text=[self.placeholder],
                return_text_replacement_offsets=True,
                **self._options | _RAW,
            )
        except (ValueError, ArithmeticError) as error:
            raise bad_request(
                f"The model's processor cannot take an image of {picture.width} x "
                f"{picture.height} pixels ({error}); send one of another size"
            ) from None
        text = made["text_replacement_offsets"][0][0]["replacement"]
        pixels = np.ascontiguousarray(made["pixel_values"], dtype=np.uint8)
        tensors: dict[str, NDArray[Any]] = {"pixels": pixels, "levels": self._levels()}
        grid = None
        if self._inputs == "patches":
            tensors["shape"] = made["image_grid_thw"]
            _, rows, columns = (tensors["shape"][0] // self._images.merge_size).tolist()
            grid = rows, columns
        layout = ImageLayout(text, text.count(self._token), grid)
        return Prepared(layout, safetensors.numpy.save(tensors))

    def _levels(self) -> NDArray[np.float32]:
        """[3, 256]"""

        def setting(name: str) -> Any:
            return self._options.get(name, getattr(self._images, name))

        levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if setting("do_rescale"):
            levels = self._images.rescale(levels, setting("rescale_factor"))
        if setting("do_normalize"):
            levels = self._images.normalize(levels, setting("image_mean"), setting("image_std"))
        return np.ascontiguousarray(levels[:, 0], dtype=np.float32)

    def _with_size(self, options: dict[str, Any]) -> dict[str, Any]:
        """Qwen's processor wants both bounds, and takes them under their older names no more."""
        if self._inputs != "patches":
            return options
        if unread := options.get("size", {}).keys() - _PIXEL_BOUNDS.values():
            raise ValueError(
                f"size has shortest_edge and longest_edge, in pixels, got {min(unread)}"
            )
        bounds = {edge: options[name] for name, edge in _PIXEL_BOUNDS.items() if name in options}
        rest = {name: value for name, value in options.items() if name not in _PIXEL_BOUNDS}
        return rest | {"size": dict(self._images.size) | options.get("size", {}) | bounds}


def _class_named(name: str) -> Any:
    # Pixtral's processor imports a function from a module that needs torchvision. Its twin has it.
    with hidden(
        [f"{_PIXTRAL}pixtral"], lambda _: importlib.import_module(f"{_PIXTRAL}pil_pixtral")
    ):
        return pkgutil.resolve_name(f"transformers.models.{name}")


def _without_video(processor: Any) -> Any:
    """transformers' processors of videos need torchvision."""
    parts = {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])}
    return type(processor.__name__, (processor,), parts)


def _tokenizer_of(added_tokens: list[str], special_tokens: dict[str, str]) -> Any:
    """Only names of tokens matter here, and a whole vocabulary takes seconds to load."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.add_special_tokens(added_tokens)
    return transformers.TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=tokenizer, **special_tokens
    )
