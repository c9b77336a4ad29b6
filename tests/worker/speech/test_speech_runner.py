import pytest
import torch

from stanchion_worker.backends.builtin import choose_backend, choose_cuda, choose_npu
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.speech.speech_runner import SpeechRunner
from stanchion_worker.speech.whisper_config import read_config
from tests.worker.backends.stepping import FLOAT32, random_tokens
from tests.worker.models.proof import stand_in_for
from tests.worker.speech.tiny_whisper import (
    VOCAB_SIZE,
    logits_of,
    noise,
    reference_logits,
    window_of,
    write_whisper,
)

SAMPLES = noise(13_000)
TOKENS = random_tokens(64, vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def expected(folder):
    return reference_logits(folder, SAMPLES, TOKENS)


@pytest.fixture(autouse=True)
def no_kernel_fails_its_check(caplog):
    yield
    assert not [x for x in caplog.get_records("call") if "self-check" in x.message]


def load(backend, folder, **options):
    options = RunnerOptions(folder=folder, device="cpu", kv_cache_bytes=2**21, **options)
    return SpeechRunner(read_config(folder), *choose_backend(backend, options))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_logits_match_transformers(folder, expected, backend):
    runner = load(backend, folder, **FLOAT32)
    for chunk_size in (64, 5):
        logits = logits_of(runner, SAMPLES, TOKENS, chunk_size)
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert (logits_of(runner, noise(13_000, seed=1), TOKENS) - expected).abs().max() > 0.1


def test_a_16_bit_model_with_128_bins_and_its_own_output_layer_matches(tmp_path):
    folder = write_whisper(tmp_path, torch.float16, num_mel_bins=128, tie_word_embeddings=False)
    logits = logits_of(load("cpu", folder), SAMPLES, TOKENS)
    torch.testing.assert_close(logits, reference_logits(folder, SAMPLES, TOKENS), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("quantization", "tolerance"), [("int16", 0.01), ("int8", 0.15), ("int4", 0.6)]
)
def test_rounded_weights_stay_close(folder, expected, quantization, tolerance):
    logits = logits_of(load("cpu", folder, quantization=quantization), SAMPLES, TOKENS)
    assert 2e-4 < (logits - expected).abs().max() < tolerance


def test_bits_depend_on_neither_threads_nor_blocks_nor_chunks(folder):
    alone = logits_of(load("cpu", folder), SAMPLES, TOKENS)
    other = load("cpu", folder, num_threads=2, block_size=32)
    assert torch.equal(logits_of(other, SAMPLES, TOKENS, chunk_size=1), alone)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_an_encoding_that_is_given_up_leaves_the_next_one_whole(folder, backend):
    runner = load(backend, folder)
    before, pauses = logits_of(runner, SAMPLES, TOKENS), iter(range(5))
    with pytest.raises(StopIteration):
        runner.encode(window_of(noise(500)), [0, 1, 2, 3], lambda: next(pauses))
    assert torch.equal(logits_of(runner, SAMPLES, TOKENS), before)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "choose"), [("cuda", choose_cuda), ("npu", choose_npu)])
def test_accelerators_stay_close(folder, expected, device, choose):
    options = {"dtype": "float16", "max_step_tokens": 16, "enforce_eager": True}
    options = RunnerOptions(folder=folder, kv_cache_bytes=2**21, **options)
    with stand_in_for(device):
        runner = SpeechRunner(read_config(folder), *choose(options, torch.device("cpu")))
        logits = logits_of(runner, SAMPLES, TOKENS[:17], chunk_size=16)
    torch.testing.assert_close(logits, expected[:17], atol=0.03, rtol=0)
