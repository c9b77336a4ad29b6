"""What the service asks of its child processes, besides the bus's own `CheckAnswer`."""

import msgspec

from stanchion_shared.wire.cards import ModelAssets
from stanchion_shared.wire.sequences import GrammarSpec


class LoadVocabulary(msgspec.Struct, frozen=True, tag=True):
    assets_id: str
    assets: ModelAssets
    kept_ids: frozenset[str]  # of the vocabularies that are still needed


class Compile(msgspec.Struct, frozen=True, tag=True):
    assets_id: str
    spec: GrammarSpec
