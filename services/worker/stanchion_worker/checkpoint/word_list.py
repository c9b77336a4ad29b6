"""Makes a tokenizer.json, which is what the services read, for a model that comes without one."""

from pathlib import Path

from stanchion_shared.errors import StartupError

WORD_LIST = "vocab.txt"  # all that older encoders come with


def convert_word_list(folder: Path) -> str:
    """How its words are found in a text depends on the model's type and tokenizer_config.json."""
    from transformers import AutoTokenizer  # takes seconds to import

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        definition: str = tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # each class of tokenizer has its own ways to fail
        raise StartupError(
            f"Cannot make a tokenizer of {folder / WORD_LIST} ({error}); add a tokenizer.json"
        ) from error
    return definition
