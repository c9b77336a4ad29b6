"""Reads what the other services need of a model: its tokenizer, end tokens and chat templates."""

from pathlib import Path

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.cards import ModelAssets
from stanchion_worker.checkpoint import hub
from stanchion_worker.checkpoint.model_files import read_text
from stanchion_worker.checkpoint.tokenizer_files import assets_around


def read_assets(
    folder: Path, vocab_size: int, chat_template: str | None, image_template: str | None = None
) -> ModelAssets:
    path = folder / "tokenizer.json"
    tokenizer_json = read_text(path) if path.exists() else _convert_word_list(folder)
    return assets_around(tokenizer_json, folder, vocab_size, chat_template, image_template)


def _convert_word_list(folder: Path) -> str:
    """How its words are found in a text depends on the model's type and tokenizer_config.json."""
    from transformers import AutoTokenizer  # takes seconds to import

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.encode("a")  # a list that is empty or all one line fails only here
        definition: str = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # each class of tokenizer has its own ways to fail
        raise StartupError(
            f"Cannot make a tokenizer of {folder / hub.WORD_LIST} ({error}); add a tokenizer.json"
        ) from error
    return definition
