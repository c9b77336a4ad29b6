import pytest
from tokenizers import Tokenizer

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint import model_files
from stanchion_worker.checkpoint.assets import read_assets
from tests.pooling_checkpoints import write_json

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "##s", "Café"]


@pytest.fixture
def folder(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "distilbert"})
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return tmp_path


def encode(folder, text):
    assets = read_assets(model_files.locate(str(folder), None), len(WORDS), None)
    return Tokenizer.from_str(assets.tokenizer_json).encode(text).tokens


@pytest.mark.parametrize(("lowercases", "word"), [(True, "cafe"), (False, "Café")])
def test_a_word_list_is_a_tokenizer_with_the_models_settings(folder, lowercases, word):
    write_json(folder / "tokenizer_config.json", {"do_lower_case": lowercases})
    assert encode(folder, "Cafés") == ["[CLS]", word, "##s", "[SEP]"]


@pytest.mark.parametrize("content", ["\n".join(WORDS).encode("latin-1"), b"[UNK]\ra", b""])
def test_a_word_list_that_cannot_be_read_is_refused(folder, content):
    (folder / "vocab.txt").write_bytes(content)
    with pytest.raises(StartupError, match=r"vocab\.txt"):
        encode(folder, "")
