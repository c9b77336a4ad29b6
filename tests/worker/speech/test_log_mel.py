import msgspec
import numpy as np
import pytest

from stanchion_shared.errors import RequestError
from stanchion_shared.wire.speech import AudioWindow
from stanchion_worker.speech.log_mel import LogMel
from stanchion_worker.speech.whisper_config import WhisperConfig
from tests.worker.speech.tiny_whisper import noise, reference_features, window_of

TOLERANCE = 2e-4  # transformers' transform is in float32


@pytest.fixture(scope="module")
def log_mel():
    return LogMel(WhisperConfig(max_source_positions=50))


@pytest.mark.parametrize("num_samples", [0, 1, 159, 7001, 15_300, 15_999, 16_000])
def test_a_short_file_is_padded_with_silence(log_mel, num_samples):
    samples = noise(num_samples)
    expected = reference_features(samples, seconds=1)[0].T
    np.testing.assert_allclose(log_mel(window_of(samples)), expected, atol=TOLERANCE)


def test_a_whole_window_has_the_128_bins_of_large_v3():
    samples = noise(480_000)
    features = LogMel(WhisperConfig(num_mel_bins=128))(window_of(samples))
    np.testing.assert_allclose(features, reference_features(samples, 128)[0].T, atol=TOLERANCE)


@pytest.mark.parametrize("num_samples", [7001, 16_000])
def test_an_excerpts_features_are_padded_with_zeros(log_mel, num_samples):
    samples = noise(num_samples)
    expected = reference_features(samples, padding="longest", truncation=False)[0].T
    features = log_mel(window_of(samples, is_excerpt=True))
    np.testing.assert_allclose(features[: len(expected)], expected, atol=TOLERANCE)
    assert not features[len(expected) :].any()


def test_an_excerpt_is_cut_from_the_features_of_its_whole_file(log_mel):
    samples = noise(48_000)
    samples[8_000:] //= 4_000  # much of the rest is below the floor that the start sets
    whole = reference_features(samples, seconds=1, truncation=False, padding="longest")[0].T.numpy()
    parts = (
        samples[a:b].tobytes() for a, b in [(16_000, 32_000), (15_680, 16_000), (32_000, None)]
    )
    window = AudioWindow(next(parts), True, *parts, peak=float(whole.max()) * 4 - 4)
    features = log_mel(msgspec.msgpack.encode(window))
    np.testing.assert_allclose(features, whole[100:200], atol=TOLERANCE)


@pytest.mark.parametrize("num_samples", [0, 159, 160, 199])
def test_an_excerpt_may_be_shorter_than_a_frame(log_mel, num_samples):
    features = log_mel(window_of(noise(num_samples), is_excerpt=True))
    assert np.isfinite(features).all()
    assert features.any(axis=1).sum() == num_samples // 160


@pytest.mark.parametrize(
    "data", [b"", b"RIFF", window_of(noise(16_001)), window_of(np.zeros(3, np.int8))]
)
def test_what_is_no_window_is_refused(log_mel, data):
    with pytest.raises(RequestError, match="A window of audio"):
        log_mel(data)
