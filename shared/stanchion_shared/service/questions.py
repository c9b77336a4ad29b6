"""The questions that more than one service asks."""

import random

from stanchion_shared.service.base import Service
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.hashing import grammar_key
from stanchion_shared.wire.messages import Assets, CompiledGrammar, CompileGrammar, FetchAssets
from stanchion_shared.wire.sequences import GrammarSpec


async def fetch_assets(asker: Service, assets_id: str) -> ModelAssets:
    """Waits without limit for a worker that has these assets. `asker` must watch workers."""
    draw = random.random()

    def choose() -> str | None:
        workers = asker.roster.members("worker")
        holders = [w.sender for w in workers if w.card and w.card.assets_id == assets_id]
        return holders[int(draw * len(holders))] if holders else None

    return (await asker.ask(choose, FetchAssets(assets_id), Assets)).assets


async def compile_grammar(
    asker: Service, spec: GrammarSpec, card: Card, *, wants_blob: bool
) -> CompiledGrammar:
    """Waits without limit for the verdict of the one grammar service that answers for `spec`."""
    key = grammar_key(spec, card.assets_id, card.xgrammar_version)
    question = CompileGrammar(spec, card.assets_id, card.xgrammar_version, wants_blob)
    return await asker.ask(lambda: asker.roster.pick("grammar", key), question, CompiledGrammar)
