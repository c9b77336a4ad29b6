"""Which part of a model one rank holds. No size has to be a multiple of the number of ranks."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from stanchion_shared.errors import StartupError

Tensor = TypeVar("Tensor")  # torch's, which the processes that only read settings must not import
Passed = TypeVar("Passed", contravariant=True)  # the same


class Collectives(Protocol[Tensor]):
    """Every rank of a stage makes the same calls in the same order, with tensors of one shape."""

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""

    def sum(self, x: Tensor) -> Tensor:
        """The same on every rank. It may overwrite `x`."""

    def minimum(self, value: int) -> int:
        """Over all stages."""


class Pipeline(Protocol[Passed]):
    """Joins the ranks that have the same place in their stages. The first follows the last."""

    def send(self, x: Passed) -> None:
        """To the next stage. It may wait until that one receives."""

    def receive(self, into: Passed) -> None:
        """From the stage before."""

    def minimum(self, value: int) -> int:
        """Over all ranks of all stages."""


@dataclass(frozen=True)
class Shard:
    """A stage has some consecutive layers, and each of its ranks has a part of every one."""

    rank: int = 0  # within its stage
    num_ranks: int = 1  # in each stage
    collectives: Collectives[Any] | None = None  # None for a stage's only rank
    stage: int = 0
    num_stages: int = 1
    pipeline: Pipeline[Any] | None = None  # None for a lone stage
    has_whole_experts: bool = False  # and so only some, instead of some columns of each

    @property
    def peers(self) -> list["Shard"]:
        """Those of its stage's ranks, this one's too."""
        return [replace(self, rank=rank) for rank in range(self.num_ranks)]

    @property
    def group_rank(self) -> int:
        """Among all stages' ranks. Those of one stage are neighbours."""
        return self.stage * self.num_ranks + self.rank

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.num_stages - 1

    @property
    def is_alone(self) -> bool:
        """Whether the whole model is in this process."""
        return self.collectives is None and self.pipeline is None

    def least(self, value: int) -> int:
        """Of what each rank of the whole group gives. They all must ask, in the same order."""
        others = self.pipeline or self.collectives
        return others.minimum(value) if others else value

    def sum_on_host(self, value: int, ranks_per_host: int) -> int:
        """Over this host's ranks. All ranks of all hosts must ask, as for `least`."""
        ranks = range(self.num_ranks * self.num_stages)
        values = [self.least(value if rank == self.group_rank else sys.maxsize) for rank in ranks]
        first = self.group_rank - self.group_rank % ranks_per_host
        return sum(values[first : first + ranks_per_host])

    def layers(self, num_layers: int, last_cut: int) -> range:
        """This stage's. None begins after `last_cut`, and the first is never the longest."""
        if self.num_stages > last_cut + 1:
            reason = f"has only {num_layers} layers"
            if last_cut < num_layers - 1:
                reason = f"must keep its layers from {last_cut} on together, as they share a cache"
            raise StartupError(
                f"--pipeline-parallel-size is {self.num_stages} but the model {reason}; "
                f"give at most {last_cut + 1}"
            )
        start = min(_divide(num_layers, self.num_stages)[-1].start, last_cut)
        if self.is_last_stage:
            return range(start, num_layers)
        return _divide(start, self.num_stages - 1)[self.stage]

    def experts(self, count: int) -> range | None:
        """Those that this rank has whole, or None if it has some part of all."""
        if not self.has_whole_experts or self.num_ranks == 1:
            return None
        if count < self.num_ranks:
            raise StartupError(
                f"--tensor-parallel-size is {self.num_ranks} but the model has only {count} "
                f"experts in a layer; give at most {count}, or leave out --enable-expert-parallel"
            )
        return self.part(count)

    def part(self, size: int, unit: int = 1) -> range:
        """This rank's among `size` items, each of which is `unit` rows or columns wide."""
        return scaled(self.parts(size)[self.rank], unit)

    def parts(self, size: int) -> list[range]:
        self._check_enough(size, "rows in one of its matrices")
        return _divide(size, self.num_ranks)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads, and the KV heads that they read.

        With fewer KV heads than ranks, several ranks hold a copy of one and divide its queries.
        """
        self._check_enough(num_heads, "attention heads")
        group_size = num_heads // num_kv_heads
        if self.num_ranks <= num_kv_heads:
            kv_heads = self.part(num_kv_heads)
            return scaled(kv_heads, group_size), kv_heads
        teams = _divide(self.num_ranks, num_kv_heads)
        kv_head, team = next((head, team) for head, team in enumerate(teams) if self.rank in team)
        queries = _divide(group_size, len(team))[team.index(self.rank)]
        first = kv_head * group_size
        return range(first + queries.start, first + queries.stop), range(kv_head, kv_head + 1)

    def _check_enough(self, size: int, what: str) -> None:
        if size < self.num_ranks:
            raise StartupError(
                f"--tensor-parallel-size is {self.num_ranks} but the model has only {size} "
                f"{what}; give at most {size}"
            )


WHOLE = Shard()


def scaled(items: range, unit: int) -> range:
    return range(items.start * unit, items.stop * unit)


def _divide(size: int, count: int) -> list[range]:
    return [range(size * index // count, size * (index + 1) // count) for index in range(count)]
