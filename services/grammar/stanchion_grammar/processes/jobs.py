"""What passes between the service and its children, besides the bus's own `CheckAnswer`.

A command to a fork server is one byte with a socket attached. That socket then carries frames:
the id of the process that serves it, and after that a job and its reply, in turn.
"""

import msgspec

from stanchion_shared.wire.cards import ModelAssets
from stanchion_shared.wire.messages import AnswerChecked, CompiledGrammar, Refused
from stanchion_shared.wire.sequences import GrammarSpec

FORK = b"f"  # serve the socket in a new process
PREPARE = b"p"  # serve it in the fork server itself, so that later forks inherit the result


class LoadVocabulary(msgspec.Struct, frozen=True, tag=True):
    assets_id: str
    assets: ModelAssets
    kept_ids: frozenset[str]  # of the vocabularies that are still needed


class Compile(msgspec.Struct, frozen=True, tag=True):
    assets_id: str
    spec: GrammarSpec


class Prepared(msgspec.Struct, frozen=True, tag=True):
    pass


class Bug(msgspec.Struct, frozen=True, tag=True):
    """An unexpected exception, without its message, which might quote a client's input."""

    trace: str


Reply = CompiledGrammar | AnswerChecked | Refused | Prepared | Bug
