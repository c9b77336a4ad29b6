"""What a decoder sends of a file, which it goes through once before it gives any of it."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import BinaryIO

from stanchion_gateway.audio.decoder_link import SAMPLE_BYTES, Order, Piece, Survey
from stanchion_gateway.audio.decoding import PIECE_BYTES, decode
from stanchion_gateway.audio.peak_level import peak_level

_KEPT_WINDOWS = 4  # a longer file is decoded twice
_PIECES_PER_SIGN = 64


def send_file(file: BinaryIO, order: Order, send: Callable[[Piece], None]) -> None:
    survey = Survey(0, None, [])

    def counted() -> Iterator[bytes]:
        pieces = decode(file, order.rate, order.max_seconds, survey.warnings.append)
        for number, piece in enumerate(pieces, 1):
            survey.num_samples += len(piece) // SAMPLE_BYTES
            if number % _PIECES_PER_SIGN == 0:
                send(b"")
            yield piece

    num_kept = _KEPT_WINDOWS * (order.window_samples * SAMPLE_BYTES // PIECE_BYTES + 1)
    kept = list(islice(pieces := counted(), num_kept))
    if survey.num_samples >= order.window_samples + order.hop:
        survey.peak = peak_level(chain(kept, pieces), order)
    send(survey)
    is_all = len(kept) < num_kept
    for piece in kept if is_all else decode(file, order.rate, order.max_seconds, lambda _: None):
        send(piece)
