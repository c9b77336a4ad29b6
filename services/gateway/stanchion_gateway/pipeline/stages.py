"""The pipeline: takes each kind of task through its stages.

Prompt and constraint (`plan`, off the event loop), dispatch (the fleet), text (`answer`), events.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from typing import TypeVar

import numpy as np

from stanchion_gateway.dispatch.mailbox import Update
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.pipeline.encoder_plan import Encoded, is_quick, plan_encoding
from stanchion_gateway.pipeline.events import Run, warning_of
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.observation import current_observation, serving
from stanchion_gateway.pipeline.plan import Plan, plan_generation
from stanchion_gateway.pipeline.prompt import encode_prompt
from stanchion_gateway.pipeline.tasks import Caller, EncoderTask, GenerationTask, PromptTask
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.text.codec import Codecs
from stanchion_shared.errors import RequestError

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Pipeline:
    """Whatever a task still has running is freed when it ends, on cancellation too."""

    def __init__(self, fleet: GatewayService, settings: GatewaySettings) -> None:
        self.fleet = fleet
        self.settings = settings
        self._codecs = Codecs()

    async def model(self, name: str | None) -> Model:
        card, assets = await self.fleet.model(name or None)
        return Model(card, await self._codecs.get(card.assets_id, assets), self.settings)

    async def tokenize(self, task: PromptTask) -> tuple[Model, list[int]]:
        model = await self.model(task.model)
        return model, await asyncio.to_thread(encode_prompt, model, task)

    async def plan(self, task: GenerationTask, caller: Caller) -> Plan:
        return await asyncio.to_thread(plan_generation, await self.model(task.model), task, caller)

    async def check(self, plan: Plan) -> str:
        """For a plan that is to start later: refuses its grammar now, or returns its warning."""
        if (grammar := plan.specs[0].grammar) is None:
            return warning_of(plan, ())
        try:
            return warning_of(plan, await self.fleet.compile(grammar, plan.model.card))
        except RequestError as error:
            raise RequestError(plan.blame_grammar(error.problem)) from None

    @asynccontextmanager
    async def start(
        self, plan: Plan, request_id: str, resumed: Sequence[Update] = ()
    ) -> AsyncIterator[Run]:
        """Enters once the grammar has compiled and the request is admitted.

        `resumed` is what an earlier run read, and the caller must `replay`.
        """
        card = plan.model.card
        with serving(plan, request_id):
            if plan.warning:
                log.warning("%s", plan.warning)
            try:
                generation = await self.fleet.generate(
                    card, plan.specs, request_id, *plan.caller, resumed
                )
            except RequestError as error:
                raise RequestError(plan.blame_grammar(error.problem)) from None
            with closing(generation):
                current_observation().run = run = Run(self.fleet, plan, generation)
                yield run

    async def encode(self, task: EncoderTask, caller: Caller, request_id: str) -> Encoded:
        model = await self.model(task.model)
        plan = await offload(lambda: plan_encoding(model, task, caller), not is_quick(model, task))
        packed, num_cached = [b""] * len(plan.specs), 0
        with serving(plan, request_id):
            generation = await self.fleet.generate(plan.card, plan.specs, request_id, *caller)
            with closing(generation):
                while not generation.is_finished:
                    for update in await generation.read():
                        packed[update.index] = update.vector
                        num_cached += update.num_cached_tokens
        rows = np.frombuffer(b"".join(packed), "<f4").reshape(len(packed), -1)
        return Encoded(plan, rows, num_cached)


async def offload(compute: Callable[[], Result], is_slow: bool) -> Result:
    return await asyncio.to_thread(compute) if is_slow else compute()
