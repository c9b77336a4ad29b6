"""Carries a step's rows from stage to stage, and from the last one back to the first.

The first stage has both ends of the model. So what returns is hidden states, which are far
narrower than logits, and a step without logit rows is over for a stage once it has sent its rows.
"""

from collections.abc import Callable
from typing import Generic

from torch import Tensor

from stanchion_worker.models.scope import Scope
from stanchion_worker.operations import Rows

# A stage's own layers, from hidden states and the scaled embedding. Few families read the latter.
Layers = Callable[[Rows, Rows], Rows]


class Stage(Generic[Rows]):
    def __init__(
        self,
        scope: Scope[Rows],
        layers: Layers[Rows],
        width: int,
        *,
        passes_embedding: bool = False,
        returns_all_rows: bool = False,  # if not, the last stage's layers keep the logit rows
    ) -> None:
        self._ops, self._shard, self._layers = scope.ops, scope.shard, layers
        self._passes_embedding, self._returns_all_rows = passes_embedding, returns_all_rows
        if self._shard.num_stages > 1:
            self._send, self._receive = _exchanges(scope, width)

    def run_first(self, embedded: Rows) -> Rows:
        """Returns the hidden states after the last stage's layers."""
        if self._shard.num_stages == 1:
            return self._layers(embedded, embedded)
        sent = self._pass_on(embedded, embedded)
        return self._receive(sent if self._returns_all_rows else self._ops.logit_rows(sent))

    def run_later(self) -> Rows:
        """Nobody reads the result, but a backend expects one for each logit row."""
        blank = self._ops.blank_rows()
        hidden = self._receive(blank)
        sent = self._pass_on(hidden, self._receive(blank) if self._passes_embedding else hidden)
        has_all_rows = self._returns_all_rows or not self._shard.is_last_stage
        return self._ops.logit_rows(sent) if has_all_rows else sent

    def _pass_on(self, hidden: Rows, embedded: Rows) -> Rows:
        sent = self._send(self._layers(hidden, embedded))
        if self._passes_embedding and not self._shard.is_last_stage:
            self._send(embedded)
        return sent


def _exchanges(
    scope: Scope[Rows], width: int
) -> tuple[Callable[[Rows], Rows], Callable[[Rows], Rows]]:
    """One sends rows and returns them. The other receives as many rows as it is given.

    A stage's ranks all have the same rows, so each sends only some columns and no value crosses
    the network twice.
    """
    pipeline, own = scope.shard.pipeline, scope.shard.part(width)

    def send(x: Tensor) -> Tensor:
        assert pipeline
        pipeline.send(x[:, own.start : own.stop])
        return x

    def receive(like: Tensor) -> Tensor:
        assert pipeline
        pipeline.receive(part := like.new_empty(len(like), len(own)))
        return part

    receive_part, join = scope.ops.collective(receive, len(own)), scope.joined(width)
    return scope.ops.collective(send), lambda like: join(receive_part(like))
