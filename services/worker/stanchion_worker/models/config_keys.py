"""Which keys of config.json are read for a model, so that no override is lost in silence."""

import difflib
import logging
import pkgutil
from collections.abc import Set
from pathlib import Path

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.config_overrides import ROPE_KEYS, Fields
from stanchion_worker.checkpoint.model_files import read_json
from stanchion_worker.checkpoint.overlay import base_of
from stanchion_worker.checkpoint.text_part import OUTER_SETTINGS, text_settings
from stanchion_worker.models.families.llama import Llama
from stanchion_worker.models.loading import read_family
from stanchion_worker.models.pooling_model import POOLING_KEYS, PoolingModel
from stanchion_worker.models.rope import RopeParameters

log = logging.getLogger(__name__)

_OF_ANY_MODEL = {"architectures", "model_type", "eos_token_id", "auto_map", *OUTER_SETTINGS}
_OF_POOLING_TEXT_PART = {"pad_token_id", "is_causal", "use_bidirectional_attention"}
_OF_ANY_ROPE = {*ROPE_KEYS, "rope_theta", "partial_rotary_factor"}


def check_overrides(folder: Path, overrides: Fields, pooling: PoolingModel | None) -> None:
    """A key that is not read gets a warning if the file has it, and is otherwise refused."""
    config, original = (read_json(each / "config.json") for each in (folder, base_of(folder)))
    family = pooling.family if pooling else read_family(folder)
    if family is None:
        of_text = _keys_of_transformers(text_settings(config))
    else:
        aliases = family.ALIASES
        shadowed = {aliases[key] for key in aliases.keys() & text_settings(config).keys()}
        of_text = {*family.__struct_fields__, *aliases} - shadowed - {"served_length", "image_feed"}
    of_text |= _OF_ANY_MODEL | (_OF_POOLING_TEXT_PART if pooling else set())
    of_whole = _OF_ANY_MODEL | (POOLING_KEYS if pooling else set())

    for_text = overrides
    if isinstance(config.get("text_config"), dict):
        if misplaced := sorted(overrides.keys() & of_text - of_whole):
            raise StartupError(
                f"--hf-overrides: this model reads {misplaced[0]} from its text part; give "
                f'{{"text_config": {{"{misplaced[0]}": ...}}}}'
            )
        _check_keys(overrides, original, of_whole | {"text_config"})
        for_text = overrides.get("text_config", {})
        _check_keys(for_text, text_settings(original), of_text)
    else:
        _check_keys(overrides, original, of_whole | of_text)
    if family is not None:
        for key in ROPE_KEYS:
            _check_rope(key, for_text.get(key))
    if for_text.get("sliding_window") and "sliding_window" in of_text and isinstance(family, Llama):
        _check_window(family)


def _keys_of_transformers(config: Fields) -> set[str]:
    """Of a model that is not built in. Code that comes with one may read any key."""
    classes = pkgutil.resolve_name("transformers:CONFIG_MAPPING")  # takes seconds to import
    if (name := config.get("model_type")) not in classes:
        return {*config, *_OF_ANY_ROPE}
    keys = {*classes[name].__dataclass_fields__, *classes[name].attribute_map}
    return keys | _OF_ANY_ROPE if "rope_parameters" in keys else keys


def _check_keys(overrides: Fields, original: Fields, read: Set[str]) -> None:
    for key, value in overrides.items():
        if key in read or value == original.get(key):
            continue
        if key in POOLING_KEYS:
            remedy = "it is for a model that pools, so add --runner pooling or leave it out"
        elif key in original:
            log.warning("--hf-overrides: %s has no effect, since nothing here reads it", key)
            continue
        elif nearest := difflib.get_close_matches(key, read, n=1, cutoff=0.8):
            remedy = f"did you mean {nearest[0]}?"
        else:
            remedy = "leave it out"
        raise StartupError(f"--hf-overrides: nothing reads {key} for this model; {remedy}")


def _check_rope(name: str, rope: object) -> None:
    for key, value in rope.items() if isinstance(rope, dict) else ():
        if key not in RopeParameters.__struct_fields__:
            log.warning("--hf-overrides: %s in %s has no effect on text", key, name)
        _check_rope(key, value)


def _check_window(family: Llama) -> None:
    if not any(map(family.window, range(family.num_hidden_layers))):
        log.warning(
            "--hf-overrides: sliding_window has no effect, since no layer slides; see "
            "use_sliding_window, max_window_layers and layer_types"
        )
