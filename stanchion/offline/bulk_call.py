"""What every call of `LLM` does with its prompts, on the fleet's event loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from stanchion.offline.bodies import Body, as_json
from stanchion.offline.progress import Progress
from stanchion.outputs import PoolingRequestOutput, RequestOutput
from stanchion_gateway.batches.pacing import pauses, run_windowed
from stanchion_gateway.pipeline.model import Model
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.pipeline.tasks import Caller
from stanchion_shared.errors import Problem, RequestError

Output = TypeVar("Output", bound=RequestOutput | PoolingRequestOutput[Any])
Result = TypeVar("Result")

CALLER = Caller(is_background=True)  # so that no prompt fails for having waited
_PROMPT_FIELDS = ("model", "messages", "prompt", "input", "text_1", "text_2")
_MAX_GRAMMAR_TRIES = 3  # the service is ours, so by then the grammar is what brings it down


def prefix_order(bodies: list[Body]) -> list[int]:
    """Sorted, prompts with a common prefix are neighbours, so the cache need hold only one."""

    def key(position: int) -> str:
        body = bodies[position]
        with suppress(RequestError):  # planning will say what is wrong with it
            return as_json([body[name] for name in _PROMPT_FIELDS if name in body], sort_keys=True)
        return ""

    return sorted(range(len(bodies)), key=key)


class BulkCall(ABC, Generic[Output]):
    """Gives one output for each body, in their order. A body that is refused fails alone."""

    def __init__(self, pipeline: Pipeline, model: Model, bodies: list[Body]) -> None:
        self._pipeline = pipeline
        self._model = model
        self.bodies = bodies
        self._outage: Problem | None = None

    async def run(self, progress: Progress) -> list[Output]:
        outputs: dict[int, Output] = {}

        async def positions() -> AsyncIterator[int]:
            for position in await asyncio.to_thread(prefix_order, self.bodies):
                yield position

        async def settle(position: int) -> None:
            try:
                output = await self._answer(position)
            except RequestError as error:
                output = self._failure(position, error.problem)
            outputs[position] = output
            num_tokens = len(output.prompt_token_ids)
            progress.count(num_tokens, output.num_cached_tokens, has_failed=bool(output.error))

        await run_windowed(positions(), settle, self._model.settings.batch_window)
        return [outputs[position] for position in range(len(self.bodies))]

    @abstractmethod
    async def _answer(self, position: int) -> Output: ...

    @abstractmethod
    def _failure(self, position: int, problem: Problem) -> Output:
        """It has an empty result, so that reading the results of a whole list never raises."""

    async def _persist(
        self, work: Callable[[], Awaitable[Result]], statuses: frozenset[int]
    ) -> Result:
        """Tries again for as long as the fleet refuses with one of `statuses`."""
        pause, num_grammar_tries = pauses(), 0
        while self._outage is None:
            try:
                return await work()
            except RequestError as error:
                num_grammar_tries += error.problem.code == "grammar_unavailable"
                if error.problem.status not in statuses or num_grammar_tries == _MAX_GRAMMAR_TRIES:
                    raise
                # Only an engine that cannot be restarted causes this, so the rest need not wait.
                if error.problem.code == "queue_timeout":
                    self._outage = error.problem
            await asyncio.sleep(next(pause))
        raise RequestError(self._outage)
