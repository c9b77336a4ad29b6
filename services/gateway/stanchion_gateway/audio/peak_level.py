"""The loudest value in a recording's log-mel spectrogram, below which Whisper sets its floor."""

from collections.abc import Iterable

import numpy as np
import numpy.fft
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stanchion_gateway.audio.decoder_link import Order

_TOP_HZ = 8000
_LEAST_POWER = 1e-10
_FULL_SCALE = 2**15


def peak_level(pieces: Iterable[bytes], order: Order) -> float:
    """The first piece must be longer than a frame. Frames are centred, and the ends mirrored."""
    size, hop, half = order.fft_size, order.hop, order.fft_size // 2
    taper, filters = np.hanning(size + 1)[:-1] / _FULL_SCALE, _mel_filters(order)

    def most_power(samples: NDArray[np.int16]) -> float:
        spectra = np.fft.rfft(sliding_window_view(samples, size)[::hop] * taper)
        return float(((spectra.real**2 + spectra.imag**2) @ filters).max())

    peak, rest = _LEAST_POWER, None
    for piece in pieces:
        samples = np.frombuffer(piece, "<i2")
        rest = np.concatenate([samples[half:0:-1] if rest is None else rest, samples])
        if num_frames := max(len(rest) - size, 0) // hop:  # and at least one is left
            peak = max(peak, most_power(rest[: (num_frames - 1) * hop + size]))
            rest = rest[num_frames * hop :]
    assert rest is not None
    peak = max(peak, most_power(np.pad(rest, (0, half), "reflect")[:-hop]))  # the last is dropped
    return round(float(np.log10(peak)), 6)  # so that no processor's order of sums shows


def _mel_filters(order: Order) -> NDArray[np.float64]:
    """[frequencies, bins]: triangles of equal area on Slaney's scale, linear up to 1 kHz."""
    growth = 6.4 ** (1 / 27)  # for each mel above that, which is mel 15
    mels = np.linspace(0, 15 + np.log(_TOP_HZ / 1000) / np.log(growth), order.num_mel_bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * growth ** (mels - 15))
    frequencies = np.fft.rfftfreq(order.fft_size, 1 / order.rate)
    corners = sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners], 1)
