"""What every sampler shares: the source of randomness and the ways a draw can fail."""

import hashlib
import struct

from stanchion_worker.plan import Draw

NOT_FINITE = "the model's logits hold NaN or infinity"
NOTHING_ALLOWED = "the constraints allow no token"


def uniform(draw: Draw) -> float:
    """In [0, 1), and a function of the seed, the choice and the position alone."""
    key = struct.pack("<QQQ", draw.sampling.seed % 2**64, draw.choice, draw.position)
    bits = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little")
    return (bits >> 11) / 2**53
