"""Reads the files that go with a tokenizer: its end tokens, special tokens and templates."""

import json
from pathlib import Path
from typing import Any

import msgspec

from stanchion_shared.dialects.analysis import find_markers
from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import ModelAssets
from stanchion_shared.wire.images import IMAGE_TEMPLATE
from stanchion_worker.checkpoint import hub
from stanchion_worker.checkpoint.model_files import read_json, read_text
from stanchion_worker.checkpoint.text_part import text_settings


class _Definition(msgspec.Struct):
    """Of tokenizer.json. Parsing its vocabulary too would leave the engine's heap far larger."""

    added_tokens: list[dict[str, Any]] = []


def read_added_tokens(folder: Path, tokenizer_json: str | None = None) -> list[dict[str, Any]]:
    path = folder / "tokenizer.json"
    try:
        return msgspec.json.decode(tokenizer_json or read_text(path), type=_Definition).added_tokens
    except msgspec.DecodeError:
        return list(read_json(path).get("added_tokens", []))  # its error gives the line


def read_special_tokens(folder: Path) -> dict[str, str]:
    """By their roles, such as `eos_token`."""
    older, newer = (
        read_json(folder / name) for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in (older | newer).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def assets_around(
    tokenizer_json: str,
    folder: Path,
    vocab_size: int,
    chat_template: str | None,
    image_template: str | None = None,
) -> ModelAssets:
    templates = read_chat_templates(folder, chat_template)
    if image_template and not chat_template:
        templates = templates | {IMAGE_TEMPLATE if templates else "default": image_template}
    added_tokens = read_added_tokens(folder, tokenizer_json)
    settings = read_json(folder / "tokenizer_config.json")
    special_tokens = read_special_tokens(folder)
    eos_ids = [t["id"] for t in added_tokens if t["content"] == special_tokens.get("eos_token")]
    config = read_json(folder / "config.json")
    for fields in (read_json(folder / "generation_config.json"), config, text_settings(config)):
        listed = fields.get("eos_token_id")
        eos_ids += [listed] if isinstance(listed, int) else listed or []
    response_template = settings.get("response_template")
    assets = ModelAssets(
        tokenizer_json=tokenizer_json,
        vocab_size=vocab_size,
        eos_token_ids=tuple(sorted({id_ for id_ in eos_ids if 0 <= id_ < vocab_size})),
        chat_templates=templates,
        special_tokens=special_tokens,
        response_template=json.dumps(response_template) if response_template else "",
    )
    return msgspec.structs.replace(assets, markers=find_markers(assets, added_tokens))


def read_chat_templates(folder: Path, override: str | None = None) -> dict[str, str]:
    if override is not None:
        if "{{" in override or "{%" in override:
            return {"default": override}
        if not (source := read_text(Path(override))).strip():
            raise StartupError(f"The chat template {override} is empty; give a Jinja template")
        return {"default": source}
    files = {path.stem: path for path in sorted(folder.glob(hub.NAMED_TEMPLATES))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    settings = read_json(folder / "tokenizer_config.json")
    # Without one of the tokenizer's, that of the processor which came with a tower serves.
    owner = settings if settings.get("chat_template") else read_json(folder / "chat_template.json")
    listed = owner.get("chat_template") or []
    if isinstance(listed, str):
        return {"default": listed}
    return {entry["name"]: entry["template"] for entry in listed}
