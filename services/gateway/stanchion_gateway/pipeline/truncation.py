"""Drops a chat's oldest turns until it fits.

Every cut changes the prompt from near its start, and so costs all that is cached of it. Cuts are
therefore tried at places far apart, which depend only on what comes before them. A chat that
grows is then cut at the same place for many turns.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise, takewhile

from stanchion_gateway.pipeline.tasks import IMAGE_MARK, Message

_MARKUP_TOKENS = 16  # roughly what a template puts around a message or a call
_SAMPLE_CHARACTERS = 200


def drop_old_turns(
    messages: Sequence[Message],
    fits: Callable[[list[Message]], bool],
    count_tokens: Callable[[str], int],
    stride: int,
    count_image_tokens: Callable[[str], int] = lambda _: 0,
) -> list[Message]:
    """The shortest form, if none fits. `stride` is the tokens between two usual cuts."""
    num_leading = len(list(takewhile(lambda each: each.role in ("system", "developer"), messages)))

    def cut_at(start: int) -> list[Message]:
        # An agent's many steps answer one question, without which they make no sense.
        questions = [each for each in messages[:start] if each.role == "user"]
        question = [] if messages[start].role == "user" else questions[-1:]
        return [*messages[:num_leading], *question, *messages[start:]]

    def first_that_fits(starts: list[int]) -> int | None:
        index = bisect_left(starts, True, key=lambda start: fits(cut_at(start)))
        return starts[index] if index < len(starts) else None

    possible, usual, size = _starts_of_turns(messages, num_leading + 1), [], 0
    for before, start in pairwise([num_leading, *possible]):
        size += sum(_num_tokens(message, count_tokens) for message in messages[before:start])
        size += sum(count_image_tokens(message.content) for message in messages[before:start])
        if size >= stride:
            usual.append(start)
            size = 0
    if not possible:
        return list(messages)
    return cut_at(first_that_fits(usual) or first_that_fits(possible) or possible[-1])


def _starts_of_turns(messages: Sequence[Message], first: int) -> list[int]:
    """None lies between a call and its result."""
    starts, is_before_result = [], False
    for index in reversed(range(first, len(messages))):
        role = messages[index].role
        is_before_result = role == "tool" or (is_before_result and role != "assistant")
        if role in ("user", "assistant") and not is_before_result:
            starts.append(index)
    return starts[::-1]


def _num_tokens(message: Message, count_tokens: Callable[[str], int]) -> int:
    """An estimate from the start of each text, since most of them may be dropped unread."""
    total, content = 0, IMAGE_MARK.sub("", message.content)  # which differs between gateways
    for text in (content, *(str(call.arguments) for call in message.calls)):
        sample = text[:_SAMPLE_CHARACTERS]
        total += _MARKUP_TOKENS + (count_tokens(sample) * len(text) // len(sample) if text else 0)
    return total
