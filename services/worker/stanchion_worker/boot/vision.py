"""Decides whether a model is served with images, and loads its vision tower if so.

A tower that cannot be used never keeps the model from serving text. The card then says why.
"""

import logging
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.images import ImageTraits
from stanchion_worker.checkpoint.gguf import derived_folder
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.checkpoint.tokenizer_files import read_chat_templates
from stanchion_worker.images.vision_families import (
    IMAGE_PROCESSOR_FILE,
    PROCESSOR_FILE,
    VisionFamily,
    vision_family,
)
from stanchion_worker.runner import BuiltinBackend, RunnerOptions
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.towers import VisionTower

if TYPE_CHECKING:
    from stanchion_worker.images.preprocessor import Preprocessor

log = logging.getLogger(__name__)

_DEFAULT_LIMIT = 999  # vLLM's
_VIDEO_OPTIONS = (
    "fps",
    "num_frames",
    "min_frames",
    "max_frames",
    "do_sample_frames",
    "videos_kwargs",
)
_TRIAL_SIZE = 256, 32  # thin, since some processors would enlarge it to many tiles


class _UnusableError(Exception):
    """Tells clients why there are no images. Its cause, which may name files, is for the log."""


def wants_images(settings: WorkerSettings, folder: Path) -> bool:
    """All ranks agree on this, since it asks only the flags and config.json."""
    config = read_json(folder / "config.json")
    return vision_family(config) is not None and not _why_unwanted(settings, folder, config)


class Vision:
    def __init__(self, settings: WorkerSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self._max_per_prompt = _image_limit(settings.limit_mm_per_prompt)
        self._config = read_json(folder / "config.json")
        self.chat_template: str | None = None  # the processor's, if only that one writes images
        self.why_no_images = _why_unwanted(settings, folder, self._config)
        self.tower: VisionTower | None = None
        self.traits: ImageTraits | None = None
        self.processor_digest = self.arithmetic = ""

    def load(self, options: RunnerOptions) -> RunnerOptions:
        """On the first rank, before its model, whose pool is then sized by what is left."""
        if not options.takes_images or not (family := vision_family(self._config)):
            return options
        try:
            reserved = self._load(family, options)
        except _UnusableError as error:
            self.why_no_images = str(error)
            log.warning("Only text is served. %s. %s", error, error.__cause__ or "")
            return replace(options, takes_images=not options.shard.is_alone)  # as the others do
        return replace(options, reserved_bytes=options.reserved_bytes + reserved)

    def _load(self, family: VisionFamily, options: RunnerOptions) -> int:
        """Returns the bytes to leave free for its activations."""
        if not find_spec("PIL"):
            raise _UnusableError("Images need Pillow; install stanchion[images]")
        if not any((self._folder / x).exists() for x in (PROCESSOR_FILE, IMAGE_PROCESSOR_FILE)):
            raise _UnusableError(
                f"The checkpoint has no {IMAGE_PROCESSOR_FILE}; add the original model's"
            )
        preprocessor, num_rows = self._try_processor({})
        given = self._settings.mm_processor_kwargs
        if given := {key: value for key, value in given.items() if key not in _VIDEO_OPTIONS}:
            preprocessor = self._with_options(family, given)
        if family.is_two_way and num_rows > options.max_step_tokens:
            raise _UnusableError(
                f"One step must hold an image's {num_rows} tokens; raise --max-num-batched-tokens"
            )
        if preprocessor.placeholder not in read_chat_templates(self._folder).get("default", ""):
            self.chat_template = preprocessor.chat_template or self._listed_template()
        from stanchion_worker.images.tower import Tower  # imports transformers' models

        try:
            tower = Tower(family, self._settings.backend, options)
        except Exception as error:  # transformers has many ways to refuse a configuration
            raise _UnusableError(
                "The vision tower cannot be loaded; see the worker's log"
            ) from error
        self.tower, self.processor_digest = tower, preprocessor.digest
        self.arithmetic = ", ".join([tower.arithmetic, *map(version, ("pillow", "transformers"))])
        self.traits = ImageTraits(
            preprocessor.placeholder, preprocessor.token_id, self._max_per_prompt, family.is_two_way
        )
        return tower.workspace_bytes(preprocessor.max_pixels)

    def _listed_template(self) -> str | None:
        try:
            return read_json(self._folder / "chat_template.json").get("chat_template")
        except StartupError as error:
            raise _UnusableError(
                "The processor's chat_template.json is damaged; take the original model's"
            ) from error

    def _try_processor(self, options: dict[str, Any]) -> "tuple[Preprocessor, int]":
        """With the number of tokens that it gives a small picture."""
        from PIL import Image

        from stanchion_worker.images.preprocessor import Preprocessor

        try:
            preprocessor = Preprocessor(self._folder, options)
            layout = preprocessor.prepare(Image.new("RGB", _TRIAL_SIZE)).layout
        except Exception as error:
            if options:
                raise StartupError(
                    f"--mm-processor-kwargs has a value that the processor cannot take: {error}"
                ) from error
            raise _UnusableError(
                "The checkpoint's processor cannot be used; take its files and the tokenizer from "
                "the original model"
            ) from error
        return preprocessor, layout.num_rows

    def _with_options(self, family: VisionFamily, options: dict[str, Any]) -> "Preprocessor":
        if unknown := sorted(options.keys() - set(family.options)):
            raise StartupError(
                f"--mm-processor-kwargs: nothing reads {unknown[0]} for this model's images; it "
                f"takes {', '.join(family.options)}"
            )
        return self._try_processor(options)[0]


def _why_unwanted(settings: WorkerSettings, folder: Path, config: dict[str, Any]) -> str:
    """Empty also for a model that has no tower."""
    if derived_folder.is_derived(folder):
        return (
            "GGUF files are served without a vision tower; for images, serve a model's safetensors"
        )
    if not vision_family(config):
        has_tower = config.get("vision_config") is not None
        others = "for images, serve SmolVLM, Qwen3-VL, Qwen3.5, Gemma 3 or Mistral 3"
        return f"This family's vision tower is not supported; {others}" if has_tower else ""
    if settings.language_model_only:
        return "The server was started with --language-model-only; start it without"
    if not _image_limit(settings.limit_mm_per_prompt):
        return "The server's --limit-mm-per-prompt allows no images; raise it"
    if settings.backend not in get_args(BuiltinBackend):
        return "A plug-in backend takes no images; start the server with --backend auto"
    return ""


def _image_limit(limits: dict[str, Any]) -> int:
    """As in vLLM, a limit is a count, or holds one beside sizes that only its profiling reads."""
    if unknown := sorted(limits.keys() - {"image", "video", "audio"}):
        raise StartupError(
            f"--limit-mm-per-prompt has limits for image, video and audio, got {unknown[0]!r}"
        )
    count = limits.get("image", _DEFAULT_LIMIT)
    count = count.get("count", _DEFAULT_LIMIT) if isinstance(count, dict) else count
    if type(count) is not int or count < 0:
        given = msgspec.json.encode(count).decode()
        raise StartupError(
            f'--limit-mm-per-prompt needs a count of images, such as {{"image": 4}}, got {given}'
        )
    return count
