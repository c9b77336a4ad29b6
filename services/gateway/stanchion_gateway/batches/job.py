"""Takes one claimed batch from wherever it stands to its end."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.batches.lines import Line, read_lines, split_lines
from stanchion_gateway.batches.pacing import run_windowed
from stanchion_gateway.batches.records import Batch, File, Status, now
from stanchion_gateway.batches.result_log import ResultLog
from stanchion_gateway.batches.results import Post, settle, unanswered
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.base import ConflictError, MissingDataError
from stanchion_shared.errors import Problem

_RENEWAL_S = 1.0  # also how often results are committed, and a cancellation is noticed
_DATA_GONE = Problem(410, "data_missing", "The batch's input or results were deleted from storage.")


class BatchJob:
    """`run` raises `ConflictError` if another gateway has taken the batch over."""

    def __init__(
        self, archive: Archive, batch: Batch, post: Post, settings: GatewaySettings
    ) -> None:
        self._archive = archive
        self._batch = batch
        self._post = post
        self._settings = settings
        self._runner = batch.runner

    async def run(self) -> None:
        try:
            if not self._batch.num_lines:
                await self._holding_claim(self._validate())
            if self._batch.status == "in_progress":
                await self._answer_lines()
            if not self._batch.has_ended:
                await self._holding_claim(self._finish())
        except MissingDataError:
            await self._fail(_DATA_GONE)
        await self._archive.retire(self._batch)

    async def _validate(self) -> None:
        num_lines, limit = 0, self._settings.max_batch_lines
        async for _ in split_lines(self._input()):
            if (num_lines := num_lines + 1) > limit:
                message = f"The input file has more than {limit} requests; split it."
                return await self._fail(Problem(400, "too_many_lines", message))
        if not num_lines:
            return await self._fail(Problem(400, "empty_file", "The input file has no requests."))

        def begin(batch: Batch) -> None:
            batch.num_lines = num_lines
            if batch.status == "validating":
                batch.enter("in_progress")

        return await self._update(begin)

    async def _answer_lines(self) -> None:
        """Until all have a result, or the batch is cancelled or runs out of time."""
        log: ResultLog | None = None

        async def answer_all() -> None:
            nonlocal log
            opened = log = await ResultLog.open(self._archive.storage, self._batch.id)

            async def answer(line: Line) -> None:
                await opened.add(await settle(line, self._post))

            await run_windowed(self._unsettled(log), answer, self._settings.batch_window)
            await log.commit()

        async def checkpoint() -> bool:
            if log is not None:
                await log.commit()
            await self._update(lambda batch: _copy_counts(log, batch) if log else None)
            return self._batch.status == "in_progress" and now() < self._batch.expires_at

        await _supervise(answer_all(), checkpoint)

    async def _finish(self) -> None:
        log = await ResultLog.open(self._archive.storage, self._batch.id)

        def seal(batch: Batch) -> None:
            if batch.status == "in_progress":
                batch.has_run_out = len(log.settled) < batch.num_lines
                batch.enter("finalizing")

        await self._update(seal)  # from here on it cannot be cancelled
        ending: Status = "expired" if self._batch.has_run_out else "completed"
        ending = "cancelled" if self._batch.status == "cancelling" else ending
        if len(log.settled) < self._batch.num_lines:
            async for line in self._unsettled(log):
                message = f"The batch was {ending} before line {line.number} was answered."
                await log.add(unanswered(line, f"batch_{ending}", message))
            await log.commit()
        if log.num_completed:
            await self._publish(self._batch.output_file_id, "output", log.read(failed=False))
        if log.num_failed:
            await self._publish(self._batch.error_file_id, "error", log.read(failed=True))

        def end(batch: Batch) -> None:
            _copy_counts(log, batch)
            batch.enter(ending)

        await self._update(end)

    async def _publish(self, file_id: str, kind: str, content: AsyncIterator[bytes]) -> None:
        batch = self._batch
        found = await self._archive.files.find(batch.tenant, file_id)
        if found and found[0].num_bytes is not None:
            return  # by an earlier runner
        file = File(
            id=file_id,
            tenant=batch.tenant,
            expires_at=now() + batch.output_ttl_s,
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
        )
        await self._archive.write_content(file, content)
        await self._archive.files.add(file)

    async def _input(self) -> AsyncIterator[bytes]:
        found = await self._archive.files.find(self._batch.tenant, self._batch.input_file_id)
        if found is None or found[0].num_bytes is None:
            raise MissingDataError(self._batch.input_file_id)
        async for chunk in self._archive.read_content(found[0]):
            yield chunk

    async def _unsettled(self, log: ResultLog) -> AsyncIterator[Line]:
        async for line in read_lines(self._input(), self._batch.endpoint):
            if line.number not in log.settled:
                yield line

    async def _fail(self, problem: Problem) -> None:
        def fail(batch: Batch) -> None:
            if not batch.has_ended:
                batch.problem = problem
                batch.enter("failed")

        await self._update(fail)

    async def _holding_claim(self, work: Coroutine[Any, Any, None]) -> None:
        async def renew() -> bool:
            await self._update(lambda _: None)
            return True

        await _supervise(work, renew)

    async def _update(self, change: Callable[[Batch], None]) -> None:
        def if_ours(batch: Batch) -> None:
            if batch.runner != self._runner:
                raise ConflictError(batch.id)
            change(batch)

        batches = self._archive.batches
        self._batch = await batches.update(self._batch.tenant, self._batch.id, if_ours)


async def _supervise(
    work: Coroutine[Any, Any, None], goes_on: Callable[[], Coroutine[Any, Any, bool]]
) -> None:
    """Runs `work` until it ends, or until `goes_on`, which is asked regularly, says no."""
    task = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([task], timeout=_RENEWAL_S))[0]:
            if not await goes_on():
                return
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


def _copy_counts(log: ResultLog, batch: Batch) -> None:
    batch.num_completed, batch.num_failed = log.num_completed, log.num_failed
