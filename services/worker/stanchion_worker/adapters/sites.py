"""Builds a model so that adapters can update it, and notes which matrix lies where."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stanchion_worker.operations import (
    AdapterOperations,
    Excerpt,
    Linear,
    LowRank,
    Mixture,
    Projection,
    Rows,
    Unary,
)

EMBEDDING, OUTPUT_LAYER = "model.embed_tokens", "lm_head"

_Adapted = TypeVar("_Adapted")


@dataclass(frozen=True)
class Site:
    """The part of a module that one product or lookup of this rank's has."""

    module: str
    excerpt: Excerpt
    is_lookup: bool = False
    is_transposed: bool = False  # the product takes the part's outputs for its inputs
    gain: float = 1.0
    expert: tuple[int, int] | None = None  # if the module is a stack: which, and of how many

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the module's weights."""
        return (self.expert[1], *self.excerpt.shape) if self.expert else self.excerpt.shape

    def own_part(self, update: LowRank) -> LowRank:
        """Where ranks divide the inputs, their updates are summed with their products."""
        rows, columns = self.excerpt.rows, self.excerpt.columns
        inputs, outputs = (rows, columns) if self.is_lookup else (columns, rows)
        own = self.expert[0] if self.expert else ...
        down, up = update.down[own][:, inputs], update.up[own][outputs] * self.gain
        return LowRank(up.T, down.T) if self.is_transposed else LowRank(down, up)


Spellings = tuple[Site, ...]  # of one site. An expert is a module of its own, or part of a stack


class Adapting(Generic[Rows]):
    """Stands in for a backend. Every product of named projections becomes an adapted one."""

    def __init__(self, backend: AdapterOperations[Rows]) -> None:
        self._backend = backend
        self.sites: list[Spellings] = []  # as the backend numbers them
        self.declined: set[str] = set()  # modules that it cannot adapt

    def __getattr__(self, operation: str) -> Any:
        return getattr(self._backend, operation)

    def linear(self, *parts: Projection) -> Linear[Rows]:
        product = self._backend.linear(*parts)
        return self._adapted(product, *parts) if any(part.name for part in parts) else product

    def swiglu(self, gate: Projection, up: Projection) -> Unary[Rows]:
        self._note(gate, up)
        return self._backend.adapted_swiglu(gate, up)

    def tied_embedding(self, table: Projection) -> tuple[Callable[[], Rows], Linear[Rows]]:
        embed, head = self._backend.tied_embedding(table)
        update = self.lookup_update(table)
        return lambda: update(embed()), self._adapted(head, table)

    def lookup_update(self, table: Projection, gain: float = 1.0) -> Unary[Rows]:
        """`gain` is what the rows have been multiplied by since they were looked up."""
        self.sites.append((Site(table.name, table.place, is_lookup=True, gain=gain),))
        return self._backend.adapted_lookup(*table.weight.shape)

    def adapted_experts(self, mixture: Mixture[Rows], sites: Iterable[Spellings]) -> Mixture[Rows]:
        return self._with_sites(self._backend.adapt_experts(mixture), sites) or mixture

    def adapted_latent_attention(
        self, attend: Callable[..., Rows], sites: Iterable[Spellings]
    ) -> Callable[..., Rows]:
        return self._with_sites(self._backend.adapt_latent_attention(attend), sites) or attend

    def _with_sites(self, adapted: _Adapted | None, sites: Iterable[Spellings]) -> _Adapted | None:
        if adapted:
            self.sites += sites
        else:
            self.declined |= {site.module for spellings in sites for site in spellings}
        return adapted

    def _adapted(self, product: Linear[Rows], *parts: Projection) -> Linear[Rows]:
        self._note(*parts)
        widths = [len(part.weight) for part in parts]
        return self._backend.adapted(product, parts[0].weight.shape[1], widths)

    def _note(self, *parts: Projection) -> None:
        """To an adapter a tied output layer is a module of its own."""
        names = (OUTPUT_LAYER if part.name == EMBEDDING else part.name for part in parts)
        self.sites += ((Site(name, part.place),) for name, part in zip(names, parts, strict=True))
