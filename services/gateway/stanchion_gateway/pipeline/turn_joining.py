"""Joins turns that a protocol allows and a template does not, keeping every text in its place."""

from collections.abc import Collection
from dataclasses import replace

from stanchion_gateway.pipeline.tasks import Chat, Message

_SYSTEM = ("system", "developer")
# Each is a role, and that of a message which joins it.
_LATER_SYSTEM = {(first, then) for first in ("user", "tool") for then in _SYSTEM}
_NOT_ALTERNATING = {("user", "user"), ("tool", "user"), ("assistant", "assistant")}


def with_system_in_turns(chat: Chat) -> Chat:
    """For a template that would move a reminder to the prompt's head, or has no turn for it.

    As a user's turn it would end an agent's run of steps, whose thinking templates then drop.
    """
    return _joined(chat, _LATER_SYSTEM)


def alternating(chat: Chat) -> Chat:
    """Many templates insist on it, and take a call with its result for half of a turn."""
    return _joined(chat, _NOT_ALTERNATING | _LATER_SYSTEM)


def _joined(chat: Chat, pairs: Collection[tuple[str, str]]) -> Chat:
    runs: list[list[Message]] = []
    for message in chat.messages:
        is_continued = chat.ending == "continued" and message is chat.messages[-1]
        if runs and (runs[-1][0].role, message.role) in pairs and not is_continued:
            runs[-1].append(message)
        else:
            runs.append([message])
    return chat._replace(messages=[run[0] if len(run) == 1 else _as_one(run) for run in runs])


def _as_one(run: list[Message]) -> Message:
    return replace(
        run[0],
        content="\n\n".join(each.content for each in run if each.content),
        reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
        calls=[call for each in run for call in each.calls],
    )
