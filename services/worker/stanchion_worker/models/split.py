"""Puts together what the ranks compute apart. For a lone rank it adds no operation at all.

A layer is split in a pair of products: each rank computes some of the first one's outputs, which
are its inputs to the second, and the second's results are summed.
"""

from collections.abc import Callable
from typing import Generic

import torch
from torch import Tensor
from torch.nn import functional

from stanchion_worker.operations import Linear, Operations, Rows
from stanchion_worker.shard import Shard
from stanchion_worker.weights.reader import Checkpoint


class Split(Generic[Rows]):
    def __init__(self, shard: Shard, ops: Operations[Rows]) -> None:
        self.shard = shard
        self._ops = ops

    def summed(self, partial: Linear[Rows]) -> Linear[Rows]:
        """Sums over the ranks. Only the first adds the residual, and only it may have a bias."""
        if self.shard.collectives is None:
            return partial
        add_up = self._ops.collective(self.shard.collectives.sum)

        def apply(x: Rows, residual: Rows | None = None) -> Rows:
            return add_up(partial(x, residual if self.shard.rank == 0 else None))

        return apply

    def joined(self, width: int) -> Callable[[Rows], Rows]:
        """Sets side by side each rank's `shard.part(width)` of the columns."""
        if (collectives := self.shard.collectives) is None:
            return lambda x: x
        widths = [len(part) for part in self.shard.parts(width)]

        def join(x: Tensor) -> Tensor:
            parts = collectives.gather(functional.pad(x, (0, max(widths) - x.shape[1])))
            return torch.cat([part[:, :n] for part, n in zip(parts, widths, strict=True)], dim=1)

        return self._ops.collective(join, width)

    def vocabulary(
        self, weights: Checkpoint, vocab_size: int, hidden_size: int, *, is_tied: bool
    ) -> tuple[Callable[[], Rows], Callable[[Rows], Rows]]:
        """The embedding and the output layer.

        The output layer is split by token. The embedding is split by column, so that a lookup
        needs no mask; a tied table is therefore read once for each.
        """
        name, shape, ops = "model.embed_tokens.weight", (vocab_size, hidden_size), self._ops
        if is_tied and self.shard.num_ranks == 1:
            return ops.tied_embedding(weights.matrix(name, *shape))
        embed = ops.embedding(weights.matrix(name, *shape, columns=self.shard.part(hidden_size)))
        module = "model.embed_tokens" if is_tied else "lm_head"
        head = ops.linear(weights.projection(module, shape, rows=self.shard.part(vocab_size)))
        join_hidden, join_logits = self.joined(hidden_size), self.joined(vocab_size)
        return lambda: join_hidden(embed()), lambda x: join_logits(head(x))
