"""The first rank's hold on the others. To the step loop the group is one `Runner`.

A group is never repaired. Whatever happens to a rank ends the engine process, the others end with
it, and the worker starts afresh as it does after any crash.
"""

import dataclasses
import logging
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import start_blocking_child
from stanchion_shared.process.supervision import Watchdog
from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.backends.range_checks import check_plan
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.plan import Draw, DrawFailure, Sample, StepPlan
from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.adapter_sharing import AdapterSender, OtherRanks
from stanchion_worker.ranks.assembly import await_ranks
from stanchion_worker.ranks.link import (
    LOOPBACK,
    RANK_MODULE,
    AdapterRead,
    Configure,
    Failed,
    Link,
    Loaded,
    Message,
    Start,
    Step,
    send,
    terms_of,
)
from stanchion_worker.runner import DeviceError, Runner
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import Shard

log = logging.getLogger(__name__)

Own = TypeVar("Own", bound=Runner)


class GroupRunner(Generic[Own]):
    def __init__(
        self,
        settings: WorkerSettings,
        folder: Path,
        load_shard: Callable[[Shard], Own],
        report_failure: Callable[[str], None],
    ) -> None:
        """`report_failure` is told, on another thread, why a rank could not load."""
        if settings.node_rank:
            raise StartupError(
                f"--node-rank is {settings.node_rank}, and only host 0 takes requests; "
                "run `stanchion worker` with the same flags on the other hosts"
            )
        self._report_failure: Callable[[str], None] | None = report_failure
        self._max_step_tokens = settings.max_step_tokens
        self._loaded: queue.SimpleQueue[tuple[int, Loaded]] = queue.SimpleQueue()
        self._adapters_read: queue.SimpleQueue[AdapterRead] = queue.SimpleQueue()
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._watchdogs: dict[int, Watchdog] = {}
        num_ranks = settings.num_ranks
        device = collectives.claim_device(settings, 0)

        links = {
            rank: self._start_rank(settings, folder, rank) for rank in settings.local_ranks[1:]
        }
        host = LOOPBACK
        if remote := range(len(settings.local_ranks), num_ranks):
            terms = terms_of(settings, folder)
            links |= await_ranks(settings.master_addr, settings.master_port, remote, terms)
            host = links[remote[0]].connection.getsockname()[0]
        self._links = list(links.values())
        for rank, link in links.items():
            threading.Thread(target=self._watch_link, args=(rank, link), daemon=True).start()

        self._store = collectives.host_store(host)
        send(Start(host, self._store.port), *self._links)
        num_stages = settings.pipeline_parallel_size
        self.own = load_shard(collectives.join(self._store, 0, num_ranks, host, device, num_stages))
        # Hosts may differ in their CPUs, and so in how each one's part is rounded.
        loaded = dict(self._loaded.get() for _ in links)
        others = [loaded[rank].arithmetic for rank in sorted(loaded)]
        arithmetic = _arithmetic_of([self.own.traits.arithmetic, *others], num_stages)
        self.traits = dataclasses.replace(self.own.traits, arithmetic=arithmetic)
        if isinstance(self.own, ModelRunner):
            modules = {module for each in loaded.values() for module in each.adapted_modules}
            ranks = OtherRanks(self._send, self._adapters_read, len(links), modules)
            self._adapters = AdapterSender(self.own, ranks)
        self._report_failure = None

    def forward(self, plan: StepPlan) -> None:
        check_plan(plan, self.traits, self._max_step_tokens)  # while it can still fail alone
        try:
            self._send(Step(plan))
            self.own.forward(plan)
        except Exception as error:
            raise DeviceError(f"the ranks are out of step after this error: {error}") from error

    def sample(self, draws: Sequence[Draw]) -> list[Sample | DrawFailure]:
        return self.own.sample(draws)

    def read_adapter(self, folder: Path) -> LoadedAdapter:
        return self._adapters.read(folder)

    def place_adapter(self, slot: int, adapter: LoadedAdapter) -> None:
        self._adapters.place(slot, adapter)

    def _send(self, message: Message) -> None:
        with self._sending:
            send(message, *self._links)

    def _start_rank(self, settings: WorkerSettings, folder: Path, rank: int) -> Link:
        child, connection = start_blocking_child(RANK_MODULE, str(rank))
        self._watchdogs[rank] = Watchdog(child)
        link = Link(connection)
        send(Configure(settings.for_child(), str(folder)), link)
        return link

    def _watch_link(self, rank: int, link: Link) -> NoReturn:
        while isinstance(message := link.receive(), Loaded | AdapterRead):
            if isinstance(message, Loaded):
                self._loaded.put((rank, message))
            else:
                self._adapters_read.put(message)
        fate = self._watchdogs[rank].kill_reason if rank in self._watchdogs else None
        if isinstance(message, Failed):
            fate = f"failed: {message.reason}"
        self._end(f"Rank {rank} {fate or 'has gone'}")

    def _end(self, reason: str) -> NoReturn:
        """From a watching thread, since the step thread may be waiting in a collective."""
        with self._ending:
            try:
                if self._report_failure:
                    self._report_failure(reason)
                else:
                    log.error("%s, which ends the group", reason)
            finally:
                os._exit(1)


def _arithmetic_of(ranks: list[str], num_stages: int) -> str:
    """Rows pass between stages unrounded, so stages alone give what one rank would."""
    if len(ranks) == num_stages and len(set(ranks)) == 1:
        return ranks[0]
    return "; ".join([f"{len(ranks) // num_stages} ranks", *ranks])
