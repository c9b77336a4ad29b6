"""What it means to encode a sequence's missing image, or its audio."""

import math
from typing import Protocol

from stanchion_shared.byte_cache import ByteCache
from stanchion_worker.engine.prompt_images import Features
from stanchion_worker.engine.sequence import Sequence
from stanchion_worker.towers import Pause, SpeechEncoder, VisionTower

_RECENT_FEATURE_BYTES = 256 << 20


class MediaEncoding(Protocol):
    @property
    def share(self) -> float:
        """Of the streams' time, that each sequence which waits for it may take."""

    def recall(self, sequence: Sequence) -> None:
        """Gives it what it lacks, if that has been encoded lately."""

    def encode(self, sequence: Sequence, data: bytes, pause: Pause) -> None: ...


class ImageEncoding:
    share = 0.25

    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._recent: ByteCache[Features] = ByteCache(_RECENT_FEATURE_BYTES)

    def recall(self, sequence: Sequence) -> None:
        assert sequence.images
        if (features := self._recent.get(_feature_key(sequence))) is not None:
            sequence.images.provide(features)

    def encode(self, sequence: Sequence, data: bytes, pause: Pause) -> None:
        key = _feature_key(sequence)
        features = self._tower.encode(data, sequence.adapter, pause)
        self._recent.put(key, features, features.nbytes)


class AudioEncoding:
    share = math.inf  # nobody reads a transcript token by token, and full batches decode faster

    def __init__(self, encoder: SpeechEncoder) -> None:
        self._encoder = encoder

    def recall(self, sequence: Sequence) -> None:
        """The cache has been asked already."""

    def encode(self, sequence: Sequence, data: bytes, pause: Pause) -> None:
        output = sequence.encoder_output
        assert output
        self._encoder.encode(data, output.ids, pause)
        output.mark_filled()


def _feature_key(sequence: Sequence) -> str:
    adapter = sequence.adapter
    changes_tower = adapter.digest if adapter and adapter.tower_updates else ""
    return f"{sequence.missing_media} {changes_tower} {sequence.prefix_key.weights_id}"
