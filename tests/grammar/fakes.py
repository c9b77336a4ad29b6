"""The services around the grammar service, reduced to what it needs of them."""

import asyncio
import contextlib
import functools
import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

from stanchion_grammar.service import GrammarService
from stanchion_grammar.settings import GrammarSettings
from stanchion_shared.bus import EmbeddedBus
from stanchion_shared.hints import MemoryHints
from stanchion_shared.service.base import Service
from stanchion_shared.service.questions import compile_grammar
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import (
    AnswerChecked,
    Assets,
    CheckAnswer,
    FetchAssets,
    Heartbeat,
)
from stanchion_shared.wire.sequences import GrammarSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2


@functools.cache
def smol_assets() -> ModelAssets:
    name = "tokenizer.json"
    path = try_to_load_from_cache(MODEL, name) or hf_hub_download(MODEL, name)
    return ModelAssets(Path(path).read_text(encoding="utf-8"), 49152, (END_OF_TURN,))


def endless_grammar(tag: str = "") -> GrammarSpec:
    """Takes minutes and gigabytes to compile: every rule needs a pass over the vocabulary."""
    rules = "".join(f'r{i} ::= "." | [^.] r{i + 1}\n' for i in range(30_000))
    return GrammarSpec("ebnf", f'root ::= "{tag}" r0\n{rules}r30000 ::= "."')


async def until(condition: Callable[[], object]) -> None:
    async with asyncio.timeout(120):
        while not condition():  # noqa: ASYNC110 (other processes set no event)
            await asyncio.sleep(0.03)


class FakeWorker(Service):
    """Serves its assets, and asks what a worker or a gateway would."""

    role = "worker"
    watches = ("grammar",)

    def __init__(self, bus, assets=None):
        super().__init__(bus)
        self.assets = assets or smol_assets()
        self.card = Card(
            model=MODEL,
            boot_id="boot",
            context_length=8192,
            block_size=16,
            num_blocks=512,
            max_num_sequences=8,
            xgrammar_version=importlib.metadata.version("xgrammar"),
            assets_id=self.assets.digest(),
            weights_id="weights",
            fingerprint="fingerprint",
            backend="portable",
        )

    def heartbeat(self):
        return Heartbeat(self.id, self.role, self.state, MODEL, self.card)

    def receive(self, envelope):
        if isinstance(envelope.message, FetchAssets):
            self.bus.answer(envelope, Assets(self.assets))

    async def compile(self, spec, *, wants_blob=True):
        return (await compile_grammar(self, spec, self.card, wants_blob=wants_blob)).blob

    async def check(self, spec, text):
        def choose():
            return self.roster.pick("grammar", "")

        return (await self.ask(choose, CheckAnswer(spec, text), AnswerChecked)).violation


@contextlib.asynccontextmanager
async def running_service(hints=None, **settings):
    bus = EmbeddedBus()
    service = GrammarService(bus, hints or MemoryHints(), GrammarSettings(**settings))
    worker = FakeWorker(bus)
    await service.start()
    await worker.start()
    try:
        yield service, worker
    finally:
        await worker.stop()
        await service.stop()
        await bus.close()
