"""The one rule of Whisper's that reads logits: whether a timestamp is due."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from stanchion_worker.plan import Draw


def settled(draw: Draw, logits: NDArray[np.float32]) -> Draw:
    """Leaves only the timestamps, if together they are likelier than any other allowed token."""
    if (first := draw.first_timestamp_id) is None or draw.mask is None:
        return draw
    bits = np.unpackbits(draw.mask.view(np.uint8), bitorder="little")
    is_allowed = bits[: len(logits)].view(np.bool_)
    timestamps, others = logits[first:][is_allowed[first:]], logits[:first]
    if not len(timestamps):
        return draw
    best = others.argmax()  # several times faster than a maximum under the mask
    rival = others[best] if is_allowed[best] else others[is_allowed[:first]].max(initial=-np.inf)
    with np.errstate(all="ignore"):  # logits that are not finite are for the sampler to report
        is_due = np.exp(timestamps.astype(np.float64) - rival).sum() > 1
    if not is_due:
        return draw
    bits[:first] = 0
    return replace(draw, mask=np.packbits(bits, bitorder="little").view(np.int32))
