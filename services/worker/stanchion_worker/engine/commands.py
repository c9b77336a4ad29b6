"""What a worker and its engine process say to each other, over a socket pair."""

import msgspec

from stanchion_shared.errors import Problem
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Attempt, AttemptId, Output
from stanchion_shared.wire.sequences import GrammarSpec


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Boot(_Message):
    boot_id: str
    settings_json: str


class Admit(_Message):
    attempt: Attempt


class Drop(_Message):
    attempts: list[AttemptId]


class GrammarFetched(_Message):
    key: str
    blob: bytes = b""
    problem: Problem | None = None


Command = Admit | Drop | GrammarFetched


class Booted(_Message):
    card: Card
    assets: ModelAssets


class BootFailed(_Message):
    reason: str


class GrammarWanted(_Message):
    key: str
    spec: GrammarSpec


class RunningAlone(_Message):
    """Precedes a suspect's step, so that a crash is blamed on it only if it was running."""

    attempt: AttemptId


class Report(_Message):
    """Follows every step, and is repeated while sequences wait, so silence means a step."""

    outputs: list[Output]
    failures: list[tuple[AttemptId, Problem]]
    prefilling: dict[str, int]  # by sequence id, the tokens still to compute
    added_hashes: list[bytes]
    removed_hashes: list[bytes]
    num_held: int
    num_running: int
    num_used_blocks: int
    num_preemptions: int
    num_commands: int  # handled since boot
    num_background_running: int = 0


Event = Booted | BootFailed | GrammarWanted | RunningAlone | Report
