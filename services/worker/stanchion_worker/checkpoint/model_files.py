"""Finds a model's files, identifies them, and reads those that are text."""

import hashlib
import json
from pathlib import Path
from typing import Any

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint import hub
from stanchion_worker.checkpoint.file_digest import digest_file

_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_MODEL_FILES = ("config.json", "*.py", "model.safetensors.index.json")  # beside the weights


def locate(model: str, revision: str | None) -> Path:
    """Returns the model's folder, downloading it if it is not on this machine."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartupError(f"{model} is not a folder; give the one that holds config.json")
        folder = _snapshot(model, revision)
    if lacking := _lacking_file(folder):
        raise StartupError(f"{model} has no {lacking}; a model in transformers' layout is needed")
    return folder


def read_generation_defaults(folder: Path) -> dict[str, float]:
    config = read_json(folder / "generation_config.json")
    names = {name: name for name in _SAMPLING_DEFAULTS} | {"max_new_tokens": "max_tokens"}
    return {
        api_name: float(config[name])
        for name, api_name in names.items()
        if isinstance(config.get(name), int | float)
    }


def identify_weights(folder: Path) -> str:
    """A digest of every byte of the configuration, the model's own code and the weights."""
    weights = set(folder.glob("*.safetensors"))
    # A clone has the other formats too, and a download has not.
    paths = weights - set(folder.glob(hub.OTHER_FORMATS)) or weights
    paths |= {path for pattern in _MODEL_FILES for path in folder.glob(pattern)}
    try:
        listing = "\n".join(f"{digest_file(path)} {path.name}" for path in sorted(paths))
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename or folder}: {error.strerror}") from None
    return hashlib.sha256(listing.encode()).hexdigest()[:32]


def _snapshot(model: str, revision: str | None) -> Path:
    cached = hub.cached_snapshot(model, revision)
    if cached is None or _lacking_file(cached):
        return hub.download(model, revision)
    hub.complete(model, cached)
    return cached


def _lacking_file(folder: Path) -> str | None:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    tokenizer = hub.WORD_LIST if (folder / hub.WORD_LIST).exists() else "tokenizer.json"
    for name in ("config.json", tokenizer, *sorted(set(shards))):
        if not (folder / name).exists():
            return str(name)
    return None if any(folder.glob("*.safetensors")) else "safetensors file"


def read_text(path: Path) -> str:
    """Takes a file as an editor on any system saves it."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(
            f"{path} is not {error.encoding.upper()} at byte {error.start}; save it as UTF-8"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    try:
        content = json.loads(read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
