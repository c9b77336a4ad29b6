"""Guesses with the checkpoint's own multi-token prediction layer, on the model's runner.

The layer's cache lies in the sequence's own blocks, so it is shared, copied and evicted with them.
Its entry at a position depends on the next token too. So where a prompt leaves a cached prefix, one
entry has the token of whoever came first, which only makes a guess a little less informed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stanchion_shared.errors import StartupError
from stanchion_worker.plan import Chunk, DrawFailure, Sample, StepPlan
from stanchion_worker.runner import Runner
from stanchion_worker.speculation.proposer import Drafted, Progress, Proposer, Question


@dataclass(frozen=True, slots=True)
class _Tip:
    """A hidden state that the runner holds, from which a sequence's next guess follows."""

    row: int
    position: int
    chunk: Chunk  # for its tables, which grow with the sequence


class MtpProposer(Proposer):
    def __init__(self, runner: Runner) -> None:
        traits = runner.traits
        if not traits.has_mtp:
            raise StartupError(
                f"The {traits.backend} backend does not run multi-token prediction (mtp); use a "
                "built-in backend, or another method in --speculative-config"
            )
        self._runner = runner
        self._tips: dict[Drafted, _Tip] = {}

    def observe(self, plan: StepPlan, progress: Sequence[Progress | None]) -> None:
        """Fills the layer's cache, whoever will guess: these hidden states do not come again."""
        self._tips, tips = {}, {}
        token_ids: list[int] = []
        hidden_rows: list[int] = []
        chunks, first_row = [], 0
        for chunk, each in zip(plan.chunks, progress, strict=True):
            if each and each.num_kept:
                known_ids, end = each.sequence.token_ids, chunk.start + each.num_kept
                # The last token may have no successor, but a later hit will read its entry.
                token_ids += [*known_ids[chunk.start + 1 : end + 1], known_ids[-1]][: each.num_kept]
                hidden_rows += range(first_row, first_row + each.num_kept)
                chunks.append(_within(chunk, chunk.start, each.num_kept))
                tips[each.sequence] = _Tip(hidden_rows[-1], end - 1, chunk)
            first_row += chunk.num_tokens
        if chunks:
            self._runner.forward(StepPlan(token_ids, chunks, [], [], hidden_rows))
        self._tips = tips

    def guess(self, questions: Sequence[Question]) -> list[Sample | DrawFailure | None]:
        asked = [(each, tip) for each in questions if (tip := self._tip_for(each))]
        self._tips = {}
        if not asked:
            return [None] * len(questions)
        self._runner.forward(
            StepPlan(
                token_ids=[(each.draft_ids or each.sequence.token_ids)[-1] for each, _ in asked],
                chunks=[_within(tip.chunk, tip.position, 1) for _, tip in asked],
                copies=[],
                logit_rows=list(range(len(asked))),
                hidden_rows=[tip.row for _, tip in asked],
            )
        )
        draws = []
        for row, (each, tip) in enumerate(asked):
            self._tips[each.sequence] = _Tip(row, tip.position + 1, tip.chunk)
            draws.append(replace(each.draw, row=row))
        answers = dict(zip(self._tips, self._runner.sample(draws), strict=True))
        return [answers.get(each.sequence) for each in questions]

    def forget(self, sequence: Drafted) -> None:
        self._tips.pop(sequence, None)

    def num_unread(self, sequence: Drafted) -> int | None:
        return 0 if sequence in self._tips else None

    def _tip_for(self, question: Question) -> _Tip | None:
        """That of the token before the last, if there is a block for its position."""
        tip = self._tips.get(question.sequence)
        position = len(question.sequence.token_ids) + len(question.draft_ids) - 2
        is_ready = tip is not None and tip.position == position
        return tip if is_ready and question.reserve(position + 1) else None


def _within(chunk: Chunk, start: int, num_tokens: int) -> Chunk:
    """In the same blocks. The layer has no recurrent state, and rope counts only its positions."""
    return Chunk(start, num_tokens, chunk.block_table, chunk.further_tables)
