"""Reads what kind of encoder a checkpoint holds, as sentence-transformers would."""

import logging
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import msgspec

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import EncoderTraits
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.models.families import ENCODERS
from stanchion_worker.weights.json_files import read_as

if TYPE_CHECKING:  # it loads torch
    from stanchion_worker.models.families.bert import Bert

log = logging.getLogger(__name__)

Pooling = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "lasttoken"]

_FORMER_POOLING_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class Module(msgspec.Struct, frozen=True):
    """A stage of a sentence-transformers model."""

    type: str
    path: str

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]


@dataclass(frozen=True)
class EncoderSpec:
    family: "Bert"
    traits: EncoderTraits
    pooling: Pooling
    max_length: int  # what the model's authors chose


def is_encoder(folder: Path) -> bool:
    """Also true of encoders that `describe` refuses, which must not be served as generators."""
    config = read_json(folder / "config.json")
    return (
        str(config.get("model_type")) in ENCODERS
        or _is_classifier(config)
        or (folder / "modules.json").exists()
    )


def _is_classifier(config: dict[str, Any]) -> bool:
    architectures = config.get("architectures") or []
    return any(str(name).endswith("ForSequenceClassification") for name in architectures)


def describe(folder: Path) -> EncoderSpec:
    given = read_json(folder / "config.json")
    if str(given.get("model_type")) not in ENCODERS or given.get("is_decoder"):
        raise StartupError(
            f"Embedding and reranking need an encoder of type {', '.join(ENCODERS)}; "
            f"this model's type is {given.get('model_type')!r}"
        )
    kind = pkgutil.resolve_name(ENCODERS[given["model_type"]])
    family = read_as(folder / "config.json", kind, "such an encoder is not supported")
    path = folder / "modules.json"
    stages = {each.name: each for each in read_as(path, list[Module])} if path.exists() else {}
    if unknown := stages.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise StartupError(
            f"modules.json lists {', '.join(sorted(unknown))}; only Transformer, Pooling and "
            "Normalize are supported"
        )
    model_settings = read_json(folder / "config_sentence_transformers.json")
    if (model_settings.get("prompts") or {}).get(model_settings.get("default_prompt_name")):
        raise StartupError(
            "config_sentence_transformers.json has a default prompt, which is not supported; "
            "remove default_prompt_name, and let clients put the prompt before their texts"
        )
    text_settings = read_json(folder / "sentence_bert_config.json")
    lowercases = bool(text_settings.get("do_lower_case"))

    pooling: Pooling = "cls"
    if _is_classifier(given):
        num_labels = len(given.get("id2label") or ()) or given.get("num_labels", 2)
        has_sigmoid = _has_sigmoid(given, model_settings, num_labels)
        traits = EncoderTraits("score", num_labels, lowercases, "sigmoid" if has_sigmoid else None)
    else:
        pooling = _read_pooling(folder, stages.get("Pooling"))
        traits = EncoderTraits(
            "embed",
            family.hidden_size,
            lowercases,
            "normalize" if "Normalize" in stages else None,
            bool(given.get("is_matryoshka") or given.get("matryoshka_dimensions")),
        )
    limits = (
        family.num_positions,
        text_settings.get("max_seq_length")
        or read_json(folder / "tokenizer_config.json").get("model_max_length"),
    )
    return EncoderSpec(family, traits, pooling, int(min(filter(None, limits))))


def _read_pooling(folder: Path, stage: Module | None) -> Pooling:
    if stage is None:
        log.warning("No modules.json says how to pool, so an embedding is the mean of the tokens")
        return "mean"
    path = folder / stage.path / "config.json"
    if not path.exists():
        raise StartupError(f"{path} is missing; download the model again")
    settings = read_json(path)
    flags = [key.removeprefix("pooling_mode_") for key, is_on in settings.items() if is_on is True]
    modes = settings.get("pooling_mode") or [
        _FORMER_POOLING_NAMES.get(flag, flag) for flag in flags if flag != "include_prompt"
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in get_args(Pooling):
        supported = ", ".join(get_args(Pooling))
        raise StartupError(f"{path} pools by {mode!r}; one of {supported} is needed")
    return cast(Pooling, mode)


def _has_sigmoid(config: dict[str, Any], model_settings: dict[str, Any], num_labels: int) -> bool:
    """Each release of sentence-transformers has kept the activation somewhere else."""
    path = (
        model_settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if path is None:
        return num_labels == 1
    name = str(path).rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise StartupError(f"The model's activation is {path}; Sigmoid or Identity is needed")
    return name == "Sigmoid"
