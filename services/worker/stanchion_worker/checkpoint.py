"""Finds a model's files, and reads all but its weights."""

import hashlib
import json
import os
import struct
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from stanchion_shared.cards import ModelAssets
from stanchion_shared.errors import StartupError

_WANTED_FILES = ["*.json", "*.safetensors", "*.jinja", "*.py"]  # code runs only when trusted
_UNWANTED_FILES = ["*/*", "consolidated*"]  # other formats of the same weights
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_STRIPE_BYTES = 1024
_STRIPES_PER_TENSOR = 4


def locate(model: str, revision: str | None) -> Path:
    """Returns the model's folder, downloading it if it is not on this machine."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartupError(f"{model} is not a folder; give the one that holds config.json")
        folder = _cached_snapshot(model, revision) or _download(model, revision)
    if lacking := _lacking_file(folder):
        raise StartupError(f"{model} has no {lacking}; a model in transformers' layout is needed")
    return folder


def read_assets(folder: Path, vocab_size: int, chat_template: str | None) -> ModelAssets:
    tokenizer_json = _read_text(folder / "tokenizer.json")
    added_tokens = read_json(folder / "tokenizer.json").get("added_tokens", [])
    settings = read_json(folder / "tokenizer_config.json")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (read_json(folder / "special_tokens_map.json") | settings).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    eos_ids = [t["id"] for t in added_tokens if t["content"] == special_tokens.get("eos_token")]
    for name in ("generation_config.json", "config.json"):
        listed = read_json(folder / name).get("eos_token_id")
        eos_ids += [listed] if isinstance(listed, int) else listed or []
    return ModelAssets(
        tokenizer_json=tokenizer_json,
        vocab_size=vocab_size,
        eos_token_ids=tuple(sorted({id_ for id_ in eos_ids if 0 <= id_ < vocab_size})),
        chat_templates=_chat_templates(folder, settings, chat_template),
        special_tokens=special_tokens,
    )


def read_generation_defaults(folder: Path) -> dict[str, float]:
    config = read_json(folder / "generation_config.json")
    names = {name: name for name in _SAMPLING_DEFAULTS} | {"max_new_tokens": "max_tokens"}
    return {
        api_name: float(config[name])
        for name, api_name in names.items()
        if isinstance(config.get(name), int | float)
    }


def identify_weights(folder: Path) -> str:
    """A digest of the configuration, of the model's own code and of a few stripes of every tensor.

    Training or merging changes a tensor throughout, so stripes tell checkpoints apart without
    reading gigabytes at every start.
    """
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted(folder.glob("*.py")):
        digest.update(path.read_bytes())
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            (header_size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(header_size))
            header.pop("__metadata__", None)
            for name, tensor in sorted(header.items()):
                digest.update(name.encode())
                start, end = tensor["data_offsets"]
                for offset in range(start, end, (end - start) // _STRIPES_PER_TENSOR + 1):
                    size = min(_STRIPE_BYTES, end - offset)
                    digest.update(os.pread(file.fileno(), size, 8 + header_size + offset))
    return digest.hexdigest()[:32]


def _cached_snapshot(model: str, revision: str | None) -> Path | None:
    """A complete copy is used as it is: a restart must not depend on the hub, or change weights."""
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    except ValueError:
        return None
    if not isinstance(config, str) or _lacking_file(Path(config).parent):
        return None
    folder = Path(config).parent
    return folder if (folder / "tokenizer_config.json").exists() else None


def _download(model: str, revision: str | None) -> Path:
    try:
        folder = huggingface_hub.snapshot_download(
            model, revision=revision, allow_patterns=_WANTED_FILES, ignore_patterns=_UNWANTED_FILES
        )
    except hub_errors.GatedRepoError:
        reason = "it is gated; accept its licence on huggingface.co and set HF_TOKEN"
    except hub_errors.RevisionNotFoundError:
        reason = f"it has no revision {revision}"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        reason = (
            "there is no such folder or model; check the name, or set HF_TOKEN if it is private"
        )
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        reason = f"{cause}; check the name, HF_TOKEN and the network"
    else:
        return Path(folder)
    raise StartupError(f"Cannot get the model {model}: {reason}")


def _lacking_file(folder: Path) -> str | None:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    for name in ("config.json", "tokenizer.json", *sorted(set(shards))):
        if not (folder / name).exists():
            return str(name)
    return None if any(folder.glob("*.safetensors")) else "safetensors file"


def _chat_templates(folder: Path, settings: dict[str, Any], override: str | None) -> dict[str, str]:
    if override is not None:
        if "{{" in override or "{%" in override:
            return {"default": override}
        return {"default": _read_text(Path(override))}
    if (folder / "chat_template.jinja").exists():
        return {"default": _read_text(folder / "chat_template.jinja")}
    listed = settings.get("chat_template") or []
    if isinstance(listed, str):
        return {"default": listed}
    return {entry["name"]: entry["template"] for entry in listed}


def _read_text(path: Path) -> str:
    """Takes a file as an editor on any system saves it."""
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 at byte {error.start}; save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """An absent file reads as empty."""
    try:
        content = json.loads(_read_text(path)) if path.exists() else {}
    except json.JSONDecodeError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return content
