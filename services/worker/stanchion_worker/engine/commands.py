"""What a worker and its engine process say to each other, over a socket pair."""

import logging

import msgspec

from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.adapters import Adapter
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Attempt, AttemptId, Output
from stanchion_shared.wire.sequences import GrammarSpec
from stanchion_worker.pool_claim import PoolClaim

log = logging.getLogger(__name__)


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Boot(_Message):
    boot_id: str
    settings_json: str
    claims_pool: bool = False  # from the worker, instead of sizing it alone


class PoolAnswer(_Message):
    """To `PoolWanted`, before any command. An empty one asks for a claim with fresh figures."""

    num_bytes: int | None = None
    refusal: str | None = None


class Admit(_Message):
    attempt: Attempt


class Drop(_Message):
    attempts: list[AttemptId]


class GrammarFetched(_Message):
    key: str
    blob: bytes = b""
    problem: Problem | None = None


class ResetCache(_Message):
    pass


class MediaFetched(_Message):
    attempt: AttemptId
    digest: str
    data: bytes = b""  # audio as it came, or what the processor made of an image
    problem: Problem | None = None


class ReadAdapter(_Message):
    source: str


Command = Admit | Drop | GrammarFetched | ResetCache | MediaFetched | ReadAdapter


class PoolWanted(_Message):
    claim: PoolClaim


class Booted(_Message):
    card: Card
    assets: ModelAssets
    folder: str = ""  # that is served


class BootFailed(_Message):
    reason: str


class GrammarWanted(_Message):
    key: str
    spec: GrammarSpec


class MediaWanted(_Message):
    attempt: AttemptId
    digest: str


class AdapterRead(_Message):
    source: str  # as it was asked for
    adapter: Adapter | None = None
    problem: Problem | None = None


class RunningAlone(_Message):
    """Precedes a suspect's step, so that a crash is blamed on it only if it was running."""

    attempt: AttemptId | None  # None: it has paused, and others run


class Report(_Message):
    """Follows every step, and is repeated while sequences wait, so silence means a step."""

    outputs: list[Output] = []
    failures: list[tuple[AttemptId, Problem]] = []
    prefilling: dict[str, int] = {}  # by sequence id, the tokens still to compute
    added_hashes: list[bytes] = []
    removed_hashes: list[bytes] = []
    num_held: int = 0
    num_running: int = 0
    num_background_running: int = 0
    num_used_blocks: int = 0
    num_preemptions: int = 0
    num_commands: int = 0  # handled since boot
    num_drafted_tokens: int = 0  # verified since the last report
    num_accepted_tokens: int = 0  # of those
    adapters: frozenset[str] = frozenset()  # the digests of those in memory

    def fail(self, attempt: Attempt, error: Exception) -> None:
        extra = {"request_id": attempt.request_id}
        if isinstance(error, RequestError):
            problem = error.problem
            log.warning("Sequence %s failed: %s", attempt.sequence_id, problem.code, extra=extra)
        else:
            message = f"The worker could not compute this request ({type(error).__name__})"
            problem = Problem(500, "computation_failed", message)
            log.error("Sequence %s failed", attempt.sequence_id, exc_info=error, extra=extra)
        self.failures.append((attempt.id, problem))


Event = (
    PoolWanted
    | Booted
    | BootFailed
    | GrammarWanted
    | MediaWanted
    | AdapterRead
    | RunningAlone
    | Report
)
