"""The pipeline: takes each kind of task through its stages.

Prompt and constraint (`plan`, off the event loop), dispatch (the fleet), text (`answer`), events.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from typing import TypeVar

import numpy as np

from stanchion_gateway.dispatch.image_layouts import ImageLayouts
from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.dispatch.usage import UsageTable
from stanchion_gateway.keys.keyring import Keyring
from stanchion_gateway.pipeline.encoder_plan import Encoded, is_quick, plan_encoding
from stanchion_gateway.pipeline.events import NO_USAGE, Run, Usage, warning_of
from stanchion_gateway.pipeline.image_loading import ImageLoader, ReadFile
from stanchion_gateway.pipeline.metering import Meter
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.observation import current_observation, serving
from stanchion_gateway.pipeline.plan import Plan, plan_generation
from stanchion_gateway.pipeline.prompt import encode_prompt
from stanchion_gateway.pipeline.seeds import Seeds
from stanchion_gateway.pipeline.tasks import Caller, EncoderTask, GenerationTask, PromptTask
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codecs
from stanchion_shared.errors import RequestError
from stanchion_shared.hints import MemoryHints

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Pipeline:
    """Whatever a task still has running is freed when it ends, on cancellation too."""

    def __init__(
        self,
        fleet: GatewayService,
        settings: GatewaySettings,
        meter: Meter | None = None,
        read_file: ReadFile | None = None,
    ) -> None:
        """Without a meter, every caller may do anything."""
        self.fleet = fleet
        self.settings = settings
        self.meter = meter or Meter(Keyring({}, is_open=True), MemoryHints(), UsageTable())
        self.chat_flags = dict(settings.chat_flags_by_model)
        self._codecs = Codecs()
        layouts = ImageLayouts(fleet, settings.queue_timeout)
        self._images = ImageLoader(layouts, self.meter, read_file)
        self._seeds = Seeds(settings.seed)

    async def model(self, name: str | None, caller: Caller | None = None) -> Model:
        allowed = self.meter.allowed_models(caller) if caller else None
        pins = caller.pins if caller else None
        card, assets, adapter = await self.fleet.find(name or None, allowed, pins)
        codec = await self._codecs.get(card, assets)
        settings = self.settings
        if own := self.chat_flags.get(card.model):
            settings = settings.model_copy(update=own.model_dump(exclude_unset=True))
        return Model(card, codec, settings, self._seeds).with_adapter(adapter)

    async def tokenize(
        self, task: PromptTask, caller: Caller
    ) -> tuple[Model, list[int], Sequence[str]]:
        """With what was left out of the prompt."""
        model = await self.model(task.model, caller)
        if task.images:
            task = await self._images.load(model, task, caller, must_fit=False)
        return model, await asyncio.to_thread(encode_prompt, model, task), task.ignored

    async def load_images(
        self, model: Model, task: GenerationTask, caller: Caller
    ) -> GenerationTask:
        """The task as `plan_generation` takes it."""
        if not task.images:
            return task
        is_cut = bool(task.truncate_prompt_tokens) or task.drops_old_turns
        return await self._images.load(model, task, caller, must_fit=not is_cut)

    async def plan(self, task: GenerationTask, caller: Caller) -> Plan:
        model = await self.model(task.model, caller)
        task = await self.load_images(model, task, caller)
        return await asyncio.to_thread(plan_generation, model, task, caller)

    @asynccontextmanager
    async def accept(self, plan: Plan) -> AsyncIterator[str]:
        """For a plan that the block puts aside for `run`. Gives its warning, or refuses it now.

        Whoever ends it settles its bill.
        """
        card, grammar = plan.model.card, plan.specs[0].grammar
        caller = Caller(plan.caller.tenant)  # who is waiting, even if the work may
        bill = await self.meter.admit(caller, plan.model.name, plan.num_prompt_tokens)
        try:
            with _blaming_grammar(plan):
                dropped = await self.fleet.compile(grammar, card) if grammar else ()
            yield warning_of(plan, dropped)
        except BaseException:
            await self.meter.settle(bill)
            raise

    @asynccontextmanager
    async def start(self, plan: Plan, request_id: str) -> AsyncIterator[Run]:
        """As `run`, within the limits of the caller's key."""
        most = sum(spec.max_tokens for spec in plan.specs)
        bill = await self.meter.admit(plan.caller, plan.model.name, plan.num_prompt_tokens, most)
        run = None
        try:
            async with self.run(plan, request_id) as run:
                yield run
        finally:
            bill.usage = run.usage() if run else NO_USAGE
            await self.meter.settle(bill)

    @asynccontextmanager
    async def run(
        self, plan: Plan, request_id: str, resumed: Sequence[Update] = ()
    ) -> AsyncIterator[Run]:
        """Enters once the grammar has compiled and a scheduler has the request.

        `resumed` is what an earlier run read, and the caller must `replay`.
        """
        with serving(plan, request_id):
            if plan.warning:
                log.warning("%s", plan.warning)
            with _blaming_grammar(plan):
                generation = await self.fleet.generate(
                    plan.model.card, plan.specs, request_id, *plan.caller[:2], resumed, plan.media
                )
            with closing(generation):
                current_observation().run = run = Run(self.fleet, plan, generation)
                yield run

    async def encode(self, task: EncoderTask, caller: Caller, request_id: str) -> Encoded:
        model = await self.model(task.model, caller)
        plan = await offload(lambda: plan_encoding(model, task, caller), not is_quick(model, task))
        packed, num_cached = [b""] * len(plan.specs), 0
        bill = await self.meter.admit(caller, plan.card.model, plan.num_tokens)
        try:
            with serving(plan, request_id):
                generation = await self.fleet.generate(
                    plan.card, plan.specs, request_id, *caller[:2]
                )
                bill.usage = Usage(plan.num_tokens, 0, 0, 0)
                with closing(generation):
                    while not generation.is_finished:
                        for update in await generation.read():
                            packed[update.index] = update.vector
                            num_cached += update.num_cached_tokens
            bill.usage = Usage(plan.num_tokens, num_cached, 0, 0)
        finally:
            await self.meter.settle(bill)
        rows = np.frombuffer(b"".join(packed), "<f4").reshape(len(packed), -1)
        return Encoded(plan, rows, num_cached)


@contextmanager
def _blaming_grammar(plan: Plan) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(plan.blame_grammar(error.problem)) from None


async def offload(compute: Callable[[], Result], is_slow: bool) -> Result:
    return await asyncio.to_thread(compute) if is_slow else compute()
