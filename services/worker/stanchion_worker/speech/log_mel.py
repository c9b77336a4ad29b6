"""Whisper's features. They are made in float64 and without BLAS, whose sums vary with threads."""

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, window_function

from stanchion_shared.errors import bad_request
from stanchion_shared.wire.speech import AudioWindow
from stanchion_worker.speech.whisper_config import WhisperConfig

_SAMPLE = np.dtype("<i2")
_FULL_SCALE = 2**15
_TOP_HZ = 8000.0
_LEAST_POWER = 1e-10
_DYNAMIC_RANGE = 8.0  # in powers of ten, below the loudest value
_FRAMES_AT_ONCE = 128  # whose spectra stay in the L2 cache


class LogMel:
    def __init__(self, config: WhisperConfig) -> None:
        self._config = config
        size, rate = config.spectrogram.n_fft, config.spectrogram.sampling_rate
        self._taper = window_function(size, "hann") / _FULL_SCALE
        bank = mel_filter_bank(
            size // 2 + 1, config.num_mel_bins, 0.0, _TOP_HZ, rate, "slaney", "slaney"
        )
        # Each filter is a triangle over a few frequencies: its first one, and their weights.
        self._filters = [(int((x > 0).argmax()), x[x > 0]) for x in bank.T]

    def __call__(self, data: bytes) -> NDArray[np.float32]:
        """[frames of a whole window, mel bins], from an encoded `AudioWindow`."""
        config, window = self._config, self._read(data)
        size, hop = config.spectrogram.n_fft, config.spectrogram.hop_length
        samples = np.frombuffer(window.samples, _SAMPLE)
        features = np.zeros((config.window_frames, config.num_mel_bins), np.float32)
        if not window.is_excerpt:  # so much silence that the last frame is like all later ones
            room = config.window_samples - len(samples)
            samples = np.pad(samples, (0, min(room, size + 2 * hop)))
        if not (num_frames := len(samples) // hop):
            return features
        before, after = (np.frombuffer(x, _SAMPLE) for x in (window.before, window.after))
        samples = np.concatenate([before, samples, after])
        frames = sliding_window_view(np.pad(samples, size // 2, "reflect"), size)[::hop]
        levels = np.log10(np.maximum(self._mel_power(frames[: len(samples) // hop]), _LEAST_POWER))
        floor = (levels.max() if window.peak is None else window.peak) - _DYNAMIC_RANGE
        own = levels.T[len(before) // hop :][:num_frames]
        features[:num_frames] = (np.maximum(own, floor) + 4) / 4
        if not window.is_excerpt:
            features[num_frames:] = features[num_frames - 1]
        return features

    def _read(self, data: bytes) -> AudioWindow:
        try:
            window = msgspec.msgpack.decode(data, type=AudioWindow)
        except msgspec.DecodeError as error:
            raise bad_request(f"A window of audio cannot be read ({error}).") from error
        limit = self._config.window_samples
        for size in map(len, (window.before, window.samples, window.after)):
            if size % _SAMPLE.itemsize or size > limit * _SAMPLE.itemsize:
                raise bad_request(
                    f"A window of audio holds up to {limit} samples of 16 bits, got {size} bytes."
                )
        return window

    def _mel_power(self, frames: NDArray[np.int16]) -> NDArray[np.float64]:
        """[mel bins, frames]"""
        power = np.empty((frames.shape[1] // 2 + 1, len(frames)))
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            own = slice(start, start + _FRAMES_AT_ONCE)
            spectra = np.fft.rfft(frames[own] * self._taper)
            power[:, own] = (spectra.real**2 + spectra.imag**2).T
        bands = ((x[:, None] * power[first : first + len(x)]).sum(0) for first, x in self._filters)
        return np.stack(list(bands))
