"""Drops a chat's oldest turns until it fits.

Every cut changes the prompt from near its start, and so costs all that is cached of it. Cuts are
therefore tried at places far apart, which depend only on what comes before them. A chat that
grows is then cut at the same place for many turns.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile

from stanchion_gateway.pipeline.tasks import Message

_MARKUP_CHARACTERS = 64  # roughly what a template puts around a message or a call


def drop_old_turns(
    messages: Sequence[Message], fits: Callable[[list[Message]], bool], stride: int
) -> list[Message]:
    """The shortest form, if none fits. `stride` is the characters between two usual cuts."""
    num_leading = len(list(takewhile(lambda each: each.role in ("system", "developer"), messages)))

    def cut_at(start: int) -> list[Message]:
        # An agent's many steps answer one question, without which they make no sense.
        questions = [each for each in messages[:start] if each.role == "user"]
        question = [] if messages[start].role == "user" else questions[-1:]
        return [*messages[:num_leading], *question, *messages[start:]]

    def first_that_fits(starts: list[int]) -> int | None:
        index = bisect_left(starts, True, key=lambda start: fits(cut_at(start)))
        return starts[index] if index < len(starts) else None

    possible, usual, size = [], [], 0
    for start in range(num_leading + 1, len(messages)):
        size += _num_characters(messages[start - 1])
        if messages[start].role in ("user", "assistant"):  # results go with their calls
            possible.append(start)
            if size >= stride:
                usual.append(start)
                size = 0
    if not possible:
        return list(messages)
    return cut_at(first_that_fits(usual) or first_that_fits(possible) or possible[-1])


def _num_characters(message: Message) -> int:
    texts = message.content, *(str(call.arguments) for call in message.calls)
    return sum(len(text) + _MARKUP_CHARACTERS for text in texts)
