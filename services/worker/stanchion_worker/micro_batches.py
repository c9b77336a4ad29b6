"""Cuts a step into a few that run one after another, so that the stages can overlap.

The first stage waits for the others only where there are logit rows. So all of those go into the
last micro-batch, whose logits are the step's, and the others get the prompts' earlier tokens.
"""

from bisect import bisect_left

from msgspec.structs import replace

from stanchion_worker.plan import StepPlan

_MAX_COUNT = 4  # in a full step. Each reads all weights anew
_MIN_TOKENS = 64


def cut(plan: StepPlan, max_step_tokens: int) -> list[StepPlan]:
    """For a model without recurrent states, which would need a slot at every cut."""
    num_tokens = len(plan.token_ids)
    count = num_tokens // max(max_step_tokens // _MAX_COUNT, _MIN_TOKENS)
    if count < 2 or plan.images:
        return [plan]
    size, spans = num_tokens // count, _spans(plan)
    # Only a token that comes before its chunk's first logit row can go ahead.
    free = [range(rows.start, _first_logit_row(plan, rows)) for rows in spans]
    num_ahead = size * min(count - 1, sum(map(len, free)) // size)
    if not num_ahead:
        return [plan]

    parts: list[list[tuple[int, range]]] = [[] for _ in range(num_ahead // size + 1)]
    num_taken = 0
    for index, (rows, own_free) in enumerate(zip(spans, free, strict=True)):
        num_left = min(len(own_free), num_ahead - num_taken)
        while num_left:
            length = min(num_left, size - num_taken % size)
            parts[num_taken // size].append((index, rows[:length]))
            rows, num_left, num_taken = rows[length:], num_left - length, num_taken + length
        if rows:
            parts[-1].append((index, rows))
    plans = [_plan_of(plan, spans, part) for part in parts]
    plans[0].copies.extend(plan.copies)
    return plans


def _spans(plan: StepPlan) -> list[range]:
    """Each chunk's rows."""
    spans, end = [], 0
    for chunk in plan.chunks:
        spans.append(range(end, end := end + chunk.num_tokens))
    return spans


def _logit_rows(plan: StepPlan, rows: range) -> list[int]:
    among = plan.logit_rows
    return among[bisect_left(among, rows.start) : bisect_left(among, rows.stop)]


def _first_logit_row(plan: StepPlan, rows: range) -> int:
    return min(_logit_rows(plan, rows), default=rows.stop)


def _plan_of(whole: StepPlan, spans: list[range], part: list[tuple[int, range]]) -> StepPlan:
    """`part` has some rows of some chunks, by index."""
    plan = StepPlan([], [], [], [])
    for index, rows in part:
        chunk, shift = whole.chunks[index], len(plan.token_ids) - rows.start
        first = rows.start - spans[index].start
        own = replace(chunk, start=chunk.start + first, num_tokens=len(rows))
        if chunk.rope_places:
            time, height, width = (axis[first : first + len(rows)] for axis in chunk.rope_places)
            own = replace(own, rope_places=(time, height, width))
        plan.token_ids.extend(whole.token_ids[rows.start : rows.stop])
        plan.chunks.append(own)
        plan.logit_rows.extend(row + shift for row in _logit_rows(whole, rows))
    return plan
