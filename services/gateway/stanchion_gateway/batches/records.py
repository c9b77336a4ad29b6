"""The stored descriptions of files and batches. docs/batches.md gives the format."""

import math
from typing import Literal

import msgspec

from stanchion_gateway.batches.usage import TokenCounts
from stanchion_gateway.storage.quota import Charge
from stanchion_gateway.storage.records import Record, now
from stanchion_shared.errors import Problem
from stanchion_shared.wire.adapters import NamedAdapter

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


class File(Record, kw_only=True):
    kind = "file"
    id_prefix = "file-"

    expires_at: int
    filename: str = ""
    purpose: str = "batch"
    num_bytes: int | None = None  # None while it is being written
    num_received_bytes: int = 0  # of an upload, as of `received_at`
    received_at: int = 0

    def charge(self) -> Charge:
        size = self.num_bytes or self.num_received_bytes
        return Charge(size, self.expires_at, is_final=self.num_bytes is not None)


class Batch(Record, kw_only=True):
    kind = "batch"
    id_prefix = "batch_"

    endpoint: str
    input_file_id: str
    completion_window: str
    expires_at: int
    metadata: dict[str, str] | None = None
    models: list[str] = msgspec.field(default_factory=list)  # served when it was accepted
    aliases: list[str] = msgspec.field(default_factory=list)  # their other names, and adapters'
    adapters: dict[str, NamedAdapter] = msgspec.field(default_factory=dict)  # that it has used
    output_ttl_s: int
    # Chosen in advance, so that writing the files a second time replaces the first.
    output_file_id: str = msgspec.field(default_factory=File.new_id)
    error_file_id: str = msgspec.field(default_factory=File.new_id)

    status: Status = "validating"
    entered_at: dict[Status, int] = msgspec.field(default_factory=dict)
    has_run_out: bool = False  # of time, with lines unanswered
    problem: Problem | None = None
    paused_by: Problem | None = None
    num_lines: int = 0
    num_completed: int = 0
    num_failed: int = 0
    num_result_bytes: int = 0
    usage: TokenCounts | None = None  # of the completed lines, if all of them were counted
    runner: str | None = None  # a gateway, whose claim lasts while it keeps rewriting the record

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def may_compute(self) -> bool:
        """Otherwise all that is left to do is to hand over the results."""
        return self.status in ("validating", "in_progress") and now() < self.expires_at

    def enter(self, status: Status) -> None:
        self.status = status
        self.entered_at.setdefault(status, now())

    def charge(self) -> Charge:
        """Once it has ended, its results are counted as its files."""
        size = len(msgspec.json.encode(self)) + (0 if self.has_ended else self.num_result_bytes)
        return Charge(size, math.inf, is_final=self.has_ended)
