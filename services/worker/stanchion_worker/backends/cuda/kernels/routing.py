"""Chooses each row's experts, as `Router` defines it, and lists each expert's rows."""

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-1e30)


@triton.jit
def route(
    logits,  # [rows, GROUPS, GROUP_SIZE]
    choice_bias,  # by expert, or None
    expert_gains,  # the same
    chosen,  # [rows, CHOSEN]: numbered from FIRST_HELD, and -1 for one that is not held
    gains,  # [rows, CHOSEN]
    IS_SIGMOID: tl.constexpr,
    NORMALISES: tl.constexpr,
    GAIN: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    BEST_IN_GROUP: tl.constexpr,
    CHOSEN: tl.constexpr,
    FIRST_HELD: tl.constexpr,
    HELD: tl.constexpr,
):
    """A program takes one row. Its experts exist and differ, even if its logits are NaN."""
    EXPERTS: tl.constexpr = GROUPS * GROUP_SIZE
    row = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    experts = groups[:, None] * GROUP_SIZE + members
    inside = (groups[:, None] < GROUPS) & (members < GROUP_SIZE)
    scores = tl.load(logits + row * EXPERTS + experts, mask=inside, other=float("-inf"))
    if IS_SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores
    if choice_bias is not None:
        merits += tl.load(choice_bias + experts, mask=inside, other=0.0)
    merits = tl.where(inside, tl.where(merits > _LOWEST, merits, _LOWEST), float("-inf"))

    if CHOSEN_GROUPS < GROUPS:
        best = tl.max(merits, axis=1)
        if BEST_IN_GROUP == 2:
            first = tl.min(tl.where(merits == best[:, None], members, GROUP_SIZE), axis=1)
            best += tl.max(tl.where(members == first[:, None], float("-inf"), merits), axis=1)
        is_earlier = groups[None, :] < groups[:, None]
        is_ahead = (best[None, :] > best[:, None]) | ((best[None, :] == best[:, None]) & is_earlier)
        is_in = tl.sum(is_ahead.to(tl.int32), axis=1) < CHOSEN_GROUPS
        merits = tl.where(is_in[:, None], merits, float("-inf"))

    ranks = tl.full([PADDED_GROUPS, PADDED_GROUP_SIZE], CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        winner = tl.min(tl.where(merits == tl.max(merits), experts, EXPERTS))
        is_winner = inside & (experts == winner)
        ranks = tl.where(is_winner, rank, ranks)
        merits = tl.where(is_winner, float("-inf"), merits)
    is_chosen = ranks < CHOSEN
    if NORMALISES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_gains is not None:
        scores *= tl.load(expert_gains + experts, mask=inside, other=0.0)
    if HELD < EXPERTS:
        experts -= FIRST_HELD
        experts = tl.where((experts >= 0) & (experts < HELD), experts, -1)
    tl.store(chosen + row * CHOSEN + ranks, experts, mask=is_chosen)
    tl.store(gains + row * CHOSEN + ranks, scores * GAIN, mask=is_chosen)


@triton.jit(do_not_specialize=["num_choices", "capacity"])
def list_members(
    chosen,  # [choices], of experts
    counts,  # [experts]
    members,  # [experts, capacity]: the choices that name each, in ascending order
    num_choices,
    capacity,
    STEP: tl.constexpr,
):
    """A program takes one expert."""
    expert, count = tl.program_id(0), 0
    for first in range(0, num_choices, STEP):
        choices = first + tl.arange(0, STEP)
        is_own = tl.load(chosen + choices, mask=choices < num_choices, other=-1) == expert
        ranks = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(members + expert * capacity + ranks, choices, mask=is_own)
        count += tl.sum(is_own.to(tl.int32), axis=0)
    tl.store(counts + expert, count)
