"""A fleet that recites what a test tells it to, with a real model's tokenizer."""

import asyncio
import threading
from collections import deque
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from huggingface_hub import hf_hub_download

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.usage import UsageTable
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.plan import plan_generation
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codec
from stanchion_shared.errors import Problem, RequestError
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Load
from stanchion_shared.wire.sequences import SequenceSpec, TokenLogprobs
from stanchion_shared.wire.subjects import new_id

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 2
QUIET = object()  # in a script: a few seconds pass with no news
HANG = object()  # in a script: no news ever again


@dataclass
class Worker:
    """In a script: this one answers from here on."""

    fingerprint: str


class ServedModel(NamedTuple):
    card: Card
    assets: ModelAssets


@cache
def smol_assets():
    config = msgspec.json.decode(Path(hf_hub_download(MODEL, "tokenizer_config.json")).read_bytes())
    return ModelAssets(
        tokenizer_json=Path(hf_hub_download(MODEL, "tokenizer.json")).read_text(),
        vocab_size=49152,
        eos_token_ids=(EOS,),
        chat_templates={"default": config["chat_template"]},
        special_tokens={"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"},
    )


@cache
def smol_codec():
    return Codec(smol_assets())


def tokens_of(text):
    return smol_codec().tokenizer.encode(text, add_special_tokens=False)


def served_model(template=None, **card_fields):
    assets = smol_assets()
    if template is not None:
        assets = msgspec.structs.replace(assets, chat_templates={"default": template})
    fields = {
        "model": MODEL,
        "boot_id": "boot",
        "context_length": 8192,
        "block_size": 16,
        "num_blocks": 1024,
        "max_num_sequences": 8,
        "xgrammar_version": "0",
        "assets_id": f"assets with {template}",
        "weights_id": "weights",
        "fingerprint": "fingerprint",
        "backend": "fake",
    }
    return ServedModel(Card(**fields | card_fields), assets)


def pipeline_model(assets=None):
    """As the pipeline's stages take it."""
    return Model(served_model().card, Codec(assets) if assets else smol_codec(), GatewaySettings())


def plan(model, request):
    return plan_generation(model, request.translate(max_depth=128).task, Caller())


class FakeGeneration:
    """Each read yields the script's next token for every sequence."""

    def __init__(self, specs, script, is_hanging, resumed):
        self._specs = specs
        self._num_tokens = sum(len(update.token_ids) for update in resumed)
        self._script = deque(script[self._num_tokens :])
        self._running = set(range(len(specs)))
        self.stopped = []
        self.dropped = ()
        self._fingerprint = "fingerprint"
        self._is_hanging = is_hanging
        self.is_closed = threading.Event()

    @property
    def is_finished(self):
        return not self._running

    async def read(self):
        await asyncio.sleep(0)
        step = self._script.popleft() if self._script else None
        if isinstance(step, Worker):
            self._fingerprint = step.fingerprint
        if step is QUIET or isinstance(step, Worker):
            return []
        if step is HANG:
            self._is_hanging.set()
            await asyncio.Event().wait()
        if isinstance(step, Exception):
            raise step
        self._num_tokens += 1
        return [self._update(index, step) for index in sorted(self._running)]

    def _update(self, index, token_id):
        spec = self._specs[index]
        update = Update(index, [] if token_id is None or not spec.max_tokens else [token_id])
        update.fingerprints, update.weights_id = frozenset([self._fingerprint]), "weights"
        if self._num_tokens == 1:
            update.num_cached_tokens = len(spec.prompt_ids) - 1 if spec.choice else 3
            if (num_top := spec.num_prompt_logprobs) is not None:
                update.prompt_logprobs = [_logprobs(i, num_top) for i in spec.prompt_ids[1:]]
        if (num_top := spec.sampling.num_top_logprobs) is not None:
            update.logprobs = [_logprobs(i, num_top) for i in update.token_ids]
        stops = (EOS,) if spec.grammar else spec.stop_token_ids
        if spec.max_tokens and (token_id is None or token_id in stops):
            update.finish_reason = "stop"
        elif self._num_tokens >= spec.max_tokens:
            update.finish_reason = "length"
        if update.finish_reason:
            self._running.remove(index)
        return update

    def stop(self, index):
        self.stopped.append(index)
        self._running.discard(index)

    def close(self):
        self.is_closed.set()


def _logprobs(token_id, num_top):
    others = [(100 + rank, -2.0 - rank if rank < 2 else float("-inf")) for rank in range(num_top)]
    return TokenLogprobs(-0.5, [(token_id, -0.5), *others][:num_top])


class FakeFleet:
    def __init__(self):
        self.id = new_id()
        self.usage = UsageTable()
        self.reset()

    def reset(self):
        self.served = served_model()
        self.state = "ready"
        self.lacking = []
        self.admission = None  # an exception to raise from `generate`, or HANG
        self.is_hanging = threading.Event()
        self.admission_was_cancelled = threading.Event()
        self.violation = None
        self.dropped = ()
        self.checked = []
        self.specs = []
        self.tenant = self.is_background = None
        self.generation = None
        self.say("Hello there.")

    def say(self, *steps, end=EOS):
        """Steps are texts, token ids, exceptions to raise, workers, QUIET and HANG."""
        parts = [tokens_of(step) if isinstance(step, str) else [step] for step in (*steps, end)]
        self.script = [step for part in parts for step in part]

    def missing(self):
        return self.lacking

    def offered(self, allowed=None):
        return {card.model: () for card in self.cards(allowed)}

    def cards(self, allowed=None):
        return [self.served.card] if allowed is None or MODEL in allowed else []

    def members(self):
        return []

    def is_at_work(self, gateway_id):
        return False

    def loads(self):
        return {MODEL: Load(num_running=2, num_waiting=3, num_pending_tokens=40)}

    def adapters(self, allowed=None):
        return {}

    async def find(self, name, allowed=None, pins=None):
        if name not in (None, MODEL):
            raise RequestError(Problem(404, "model_not_found", "No such model.", "model"))
        return *self.served, None

    async def generate(
        self, card, specs, request_id, tenant, is_background, resumed=(), media=None
    ):
        self.media = media
        # As the bus will, refuse what a message cannot carry.
        self.specs = msgspec.msgpack.decode(msgspec.msgpack.encode(specs), type=list[SequenceSpec])
        self.tenant, self.is_background = tenant, is_background
        if isinstance(self.admission, Exception):
            raise self.admission
        if self.admission is HANG:
            self.is_hanging.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.admission_was_cancelled.set()
        self.generation = FakeGeneration(specs, self.script, self.is_hanging, resumed)
        self.generation.dropped = self.dropped
        return self.generation

    async def compile(self, grammar, card):
        if isinstance(self.admission, Exception):
            raise self.admission
        return self.dropped

    async def check_answer(self, spec, text):
        self.checked.append((spec, text))
        return self.violation
