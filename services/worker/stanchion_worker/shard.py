"""Which part of a model one rank holds. No size has to be a multiple of the number of ranks."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from stanchion_shared.errors import StartupError

Tensor = TypeVar("Tensor")  # torch's, which the processes that only read settings must not import


class Collectives(Protocol[Tensor]):
    """Every rank makes the same calls in the same order, with tensors of one shape."""

    def gather(self, x: Tensor) -> Tensor:
        """[ranks, *x.shape]"""

    def sum(self, x: Tensor) -> Tensor:
        """The same on every rank. It may overwrite `x`."""

    def minimum(self, value: int) -> int: ...


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    num_ranks: int = 1
    collectives: Collectives[Any] | None = None  # None for a lone rank

    @property
    def peers(self) -> list["Shard"]:
        """Every rank's, this one's too."""
        return [replace(self, rank=rank) for rank in range(self.num_ranks)]

    @property
    def is_alone(self) -> bool:
        """Whether the whole model is in this process."""
        return self.collectives is None

    def least(self, value: int) -> int:
        """Of what each rank of the whole group gives. They all must ask, in the same order."""
        return self.collectives.minimum(value) if self.collectives else value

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
