"""A request and its sequences, as the gateway tracks them across attempts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from stanchion_gateway.dispatch.attempt_spans import AttemptSpans
from stanchion_gateway.dispatch.blame import Blame
from stanchion_gateway.dispatch.mailbox import Mailbox, Update
from stanchion_shared.wire.cards import Card
from stanchion_shared.wire.sequences import SequenceSpec


@dataclass(frozen=True, slots=True)
class Unsent:
    not_before: float = 0.0


@dataclass(frozen=True, slots=True)
class WithScheduler:
    holder: str


@dataclass(frozen=True, slots=True)
class WithWorker:
    holder: str


@dataclass(frozen=True, slots=True)
class Paused:
    """Until the client has read what is waiting for it."""


Place = Unsent | WithScheduler | WithWorker | Paused


@dataclass(eq=False, slots=True)
class Request:
    id: str
    card: Card
    tenant: str
    started_at: float
    spans: AttemptSpans
    is_background: bool = False
    is_warm_up: bool = False  # only fills the cache while a grammar compiles
    media: Mapping[str, bytes] = field(default_factory=dict)  # by digest, for its workers to fetch
    mailbox: Mailbox = field(default_factory=Mailbox)
    sequences: dict[int, "SequenceState"] = field(default_factory=dict)  # the unfinished, by index
    is_admitted: bool = False
    is_sequel: bool = False  # a later part of a request that has begun, as a recording's window
    worker: str | None = None  # the latest that took one of its sequences
    blame: Blame = field(default_factory=Blame)
    waited_s: float = 0.0  # with no sequence at a worker, since the last token


@dataclass(eq=False, slots=True)
class SequenceState:
    id: str
    index: int
    request: Request
    spec: SequenceSpec
    warm_up: "SequenceState | None" = None
    output_ids: list[int] = field(default_factory=list)
    num_cached_tokens: int | None = None  # None until the first output
    placed_at: float = 0.0  # when a worker first took it
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    attempt: int = 0
    place: Place = field(default_factory=Unsent)
    heard_at: float = 0.0  # when the holder last mentioned this attempt
    num_retries: int = 0  # since the last token

    worker: str | None = None  # the latest, which has its prefix cached
    boot_id: str | None = None
    lost_boot_id: str | None = None
    weights_id: str | None = None  # these two are of the worker that gave its first output
    fingerprint: str | None = None

    def resume_after(self, update: Update, now: float) -> None:
        """Goes on from what another gateway was given, as after a lost worker."""
        if self.num_cached_tokens is None:
            self.weights_id = update.weights_id
            self.fingerprint = min(update.fingerprints, default=None)
            self.num_cached_tokens = update.num_cached_tokens
            self.first_token_at = self.last_token_at = now
        self.output_ids += update.token_ids

    @property
    def attempt_id(self) -> tuple[str, int]:
        return self.id, self.attempt

    @property
    def is_suspect(self) -> bool:
        return self.request.blame.suspects(self.id)

    @property
    def is_scoring(self) -> bool:
        """Whether a worker is at its prompt's logprobs, which no cache would keep over a pause."""
        has_begun = isinstance(self.place, WithWorker) and self.num_cached_tokens is None
        return has_begun and self.spec.num_prompt_logprobs is not None

    @property
    def size(self) -> int:
        """Roughly how many values each holder has to decode and keep for it."""
        spec = self.spec
        num_values = len(spec.prompt_ids) + len(spec.stop_token_ids)
        num_values += len(spec.allowed_token_ids) + sum(map(len, spec.bad_words))
        num_values += 2 * len(spec.sampling.logit_bias)
        return num_values + (len(spec.grammar.source) // 16 if spec.grammar else 0)
