"""Remembers the requests that kill workers."""

import hashlib
from collections.abc import Callable

import msgspec

from stanchion_shared.errors import Problem
from stanchion_shared.wire.sequences import SequenceSpec

_QUARANTINE_S = 600.0

# Not a 5xx, which clients would retry.
QUARANTINED = Problem(
    422,
    "request_kills_workers",
    "This request crashed every worker that ran it, also when it ran alone. It is refused for "
    "ten minutes. The workers' logs show the cause.",
)


def request_digest(model: str, spec: SequenceSpec) -> str:
    """Leaves out the seed: a client's retry is given a new one."""
    logit_bias = dict(sorted(spec.sampling.logit_bias.items()))
    sampling = msgspec.structs.replace(spec.sampling, seed=0, logit_bias=logit_bias)
    spec = msgspec.structs.replace(spec, sampling=sampling, choice=0)
    return hashlib.sha256(msgspec.msgpack.encode((model, spec))).hexdigest()


class QuarantineList:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._until: dict[str, float] = {}

    def add(self, digest: str) -> None:
        self._until[digest] = self._clock() + _QUARANTINE_S

    def holds(self, model: str, spec: SequenceSpec) -> bool:
        self._until = {digest: end for digest, end in self._until.items() if end > self._clock()}
        return bool(self._until) and request_digest(model, spec) in self._until
