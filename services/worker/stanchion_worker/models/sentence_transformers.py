"""Reads the files in which sentence-transformers says what it does before and after a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import InputTemplate
from stanchion_worker.weights.json_files import read_as

T = TypeVar("T")
Pooling = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "lasttoken"]
_Length = Annotated[int, msgspec.Meta(gt=0)]

_STAGES = ("Transformer", "Pooling", "Normalize", "LogitScore")
_FORMER_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_PADDING_AND_CUTTING = {"padding", "padding_side", "pad_to_multiple_of", "truncation"}


class _Module(msgspec.Struct, frozen=True):
    type: str
    path: str

    @property
    def name(self) -> str:
        """A class that comes with the model keeps its whole path, whatever it is called."""
        is_standard = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_standard else self.type


class _LogitScore(msgspec.Struct, frozen=True):
    true_token_id: int
    false_token_id: int | None = None


class _Modality(msgspec.Struct, frozen=True):
    format: Literal["flat", "structured"] = "flat"


class _Processing(msgspec.Struct, frozen=True):
    common: dict[str, Any] = {}
    text: dict[str, Any] = {}
    chat_template: dict[str, Any] = {}


class TextSettings(msgspec.Struct, frozen=True):
    """sentence_bert_config.json"""

    max_seq_length: _Length | None = None
    do_lower_case: bool | None = False
    modality_config: dict[str, _Modality] = {}
    processing_kwargs: _Processing | None = None


class ModelSettings(msgspec.Struct, frozen=True):
    """config_sentence_transformers.json"""

    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: _Length | None = None


@dataclass(frozen=True)
class Stages:
    """All are defaults for a checkpoint without such files."""

    text: TextSettings
    model: ModelSettings
    pooling: Pooling | None
    pools_prompt: bool  # with the text that follows it
    normalizes: bool
    score_token_ids: tuple[int, ...]  # of a causal model: "yes", after "no" if it has that
    template: InputTemplate | None


def read_stages(folder: Path) -> Stages:
    modules = {each.name: each for each in _optional(folder / "modules.json", list[_Module])}
    if unknown := modules.keys() - set(_STAGES):
        raise StartupError(
            f"modules.json lists {', '.join(sorted(unknown))}; only sentence-transformers' own "
            f"{', '.join(_STAGES)} are supported"
        )

    def settings_of(stage: str) -> Path:
        if not (path := folder / modules[stage].path / "config.json").exists():
            raise StartupError(f"{path} is missing; download the model again")
        return path

    pooling, pools_prompt = (
        _read_pooling(settings_of("Pooling")) if "Pooling" in modules else (None, True)
    )
    token_ids: tuple[int | None, ...] = ()
    if "LogitScore" in modules:
        score = read_as(settings_of("LogitScore"), _LogitScore)
        token_ids = score.false_token_id, score.true_token_id
    text = _optional(folder / "sentence_bert_config.json", TextSettings)
    return Stages(
        text=text,
        model=_optional(folder / "config_sentence_transformers.json", ModelSettings),
        pooling=pooling,
        pools_prompt=pools_prompt,
        normalizes="Normalize" in modules,
        score_token_ids=tuple(each for each in token_ids if each is not None),
        template=_template(folder, text),
    )


def _optional(path: Path, kind: type[T]) -> T:
    return read_as(path, kind) if path.exists() else kind()


def _read_pooling(path: Path) -> tuple[Pooling, bool]:
    settings = read_as(path, dict[str, Any])
    pools_prompt = bool(settings.pop("include_prompt", True))
    flags = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True]
    modes = settings.get("pooling_mode") or [_FORMER_POOLING_NAMES.get(x, x) for x in flags]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else modes
    if mode not in get_args(Pooling):
        supported = ", ".join(get_args(Pooling))
        raise StartupError(f"{path} pools by {mode!r}; one of {supported} is needed")
    return cast(Pooling, mode), pools_prompt or mode == "lasttoken"


def _template(folder: Path, text: TextSettings) -> InputTemplate | None:
    processing = text.processing_kwargs or _Processing()
    if unknown := (processing.common | processing.text).keys() - _PADDING_AND_CUTTING:
        raise StartupError(
            f"sentence_bert_config.json has {', '.join(sorted(unknown))} in processing_kwargs, "
            "which is not supported"
        )
    if (messages := text.modality_config.get("message")) is None:
        return None
    variables = dict(processing.chat_template)
    return InputTemplate(
        name=str(variables.pop("chat_template", "default")),
        has_parts=messages.format == "structured",
        # A model that also reads images is given its texts by a processor, which adds them.
        adds_special_tokens=any(folder.glob("*processor_config.json")),
        variables=variables,
    )
