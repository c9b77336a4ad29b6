import json
import shutil
import subprocess
import sys

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.speech import SPEECH
from stanchion_worker.boot.speech import is_speech, load_speech
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.speech.whisper_config import read_config, read_traits
from tests.checkpoints import write_llama
from tests.worker.speech.tiny_whisper import GENERATION, IDS, write_whisper


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "whisper")


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def card_of(folder, **fields):
    small = {"device": "cpu", "threads": 1, "kv_cache_memory": 2**21, "numa_bind": False}
    return load_speech(WorkerSettings(model=str(folder), **small | fields), folder, "boot")[1]


def traits_of(folder):
    return read_traits(folder, read_config(folder))


def test_speech_is_told_from_text_without_torch(folder, tmp_path):
    assert not is_speech(write_llama(tmp_path / "llama"))
    script = (
        "import pathlib, sys; from stanchion_worker.boot.speech import is_speech;"
        "assert is_speech(pathlib.Path(sys.argv[1])) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, folder], check=True)


def test_the_card_says_what_the_model_hears(folder):
    card = card_of(folder)
    speech = card.speech
    assert SPEECH in card.features
    assert card.context_length == card.max_sequence_tokens == 64
    assert (speech.window_samples, speech.seconds_per_timestamp) == (16_000, 0.02)
    assert speech.language_ids == {"en": IDS["en"], "de": IDS["de"]}
    assert speech.task_ids == {task: IDS[task] for task in ("transcribe", "translate")}
    assert (speech.previous_id, speech.no_speech_id) == (IDS["startofprev"], IDS["nospeech"])


def test_a_sequence_does_not_resume_under_other_rules(folder):
    before = card_of(folder)
    change(folder / "generation_config.json", suppress_tokens=[])
    after = card_of(folder)
    assert before.weights_id != after.weights_id
    assert before.fingerprint != after.fingerprint


def test_an_english_model_takes_neither_language_nor_task(folder):
    change(folder / "generation_config.json", is_multilingual=False)
    assert traits_of(folder).language_ids == traits_of(folder).task_ids == {}


def test_an_older_checkpoint_has_its_rules_in_config_json(folder):
    change(folder / "config.json", suppress_tokens=[3, 4])
    assert traits_of(folder).suppressed_ids == tuple(GENERATION["suppress_tokens"])
    (folder / "generation_config.json").unlink()
    assert traits_of(folder).suppressed_ids == (3, 4)


@pytest.mark.parametrize("language", ["de", "<|de|>", "German"])
def test_a_tuned_model_keeps_its_language(folder, language):
    change(folder / "generation_config.json", language=language)
    assert traits_of(folder).default_language == "de"


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"tensor_parallel_size": 2}, "use --workers, not --tensor-parallel-size"),
        ({"enable_lora": True}, "leave out --enable-lora"),
        ({"speculative_config": {"model": "other"}}, "leave out --speculative-config"),
        ({"speculative_config": {"method": "mtp"}}, "leave out --speculative-config"),
        ({"backend": "fake"}, "use --backend auto"),
        ({"runner": "pooling"}, "leave out --runner"),
        ({"max_model_len": 65}, "from 1 to 64"),
        ({"kv_cache_memory": 50_000}, "raise --kv-cache-memory"),
    ],
)
def test_flags_that_cannot_apply_are_refused(folder, fields, remedy):
    with pytest.raises(StartupError, match=remedy):
        card_of(folder, **fields)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("config.json", {"architectures": ["WhisperForCausalLM"]}, "cannot transcribe"),
        ("config.json", {"encoder_attention_heads": 5}, "must divide it"),
        ("config.json", {"num_mel_bins": 128}, r"conv1.weight has shape \[64, 80, 3\]"),
        ("generation_config.json", {"language": "elvish"}, "'elvish', which the model lacks"),
        ("generation_config.json", {"suppress_tokens": "all"}, "suppress_tokens"),
        ("tokenizer.json", {"added_tokens": []}, "lacks Whisper's"),
    ],
)
def test_files_that_do_not_fit_are_refused(folder, name, fields, message):
    change(folder / name, **fields)
    with pytest.raises(StartupError, match=message):
        card_of(folder)
