"""Binds an engine or a rank to its NUMA nodes, before it loads weights and starts its threads."""

import dataclasses
import logging
from typing import get_args

from stanchion_shared.process import affinity
from stanchion_shared.process.binding import Binding, describe
from stanchion_shared.process.topology import topology_at_start
from stanchion_worker.boot.worker_index import claim_index
from stanchion_worker.runner import BuiltinBackend
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger(__name__)


def with_worker_index(settings: WorkerSettings) -> WorkerSettings:
    """Workers that were started by separate commands agree here on which is which."""
    topology = topology_at_start()
    is_open = settings.worker_index is None and settings.workers > 1
    if not (is_open and settings.numa_bind and len(topology.nodes) > 1 and _runs_on_cpu(settings)):
        return settings
    index = claim_index(settings.workers, [sorted(node.cpus) for node in topology.nodes])
    return settings.model_copy(update={"worker_index": index})


def bind(settings: WorkerSettings, rank: int) -> None:
    """Call it after starting other ranks, which would inherit this one's place."""
    if not _runs_on_cpu(settings):
        return
    done, remarks = _apply(settings.binding(rank))
    log.info("Computing with %s", "; ".join([describe(done, topology_at_start()), *remarks]))


def _apply(binding: Binding) -> tuple[Binding, list[str]]:
    """What has come of it, and why not more."""
    try:
        if binding.nodes:
            affinity.run_on(binding.cpus)
    except OSError as error:
        return Binding(binding.num_threads), [f"binding to a node was refused ({error.strerror})"]
    if not binding.memory_nodes:
        return binding, []
    try:
        if not affinity.has_memory_policy():
            affinity.prefer_memory_of(binding.memory_nodes)
            return binding, []
        remark = "the memory policy that it was started with stays"
    except OSError as error:
        remark = (
            f"a memory policy was refused ({error.strerror}; a container needs CAP_SYS_NICE for "
            "one), so each page lies near the thread that first writes it"
        )
    return dataclasses.replace(binding, memory_nodes=()), [remark]


def _runs_on_cpu(settings: WorkerSettings) -> bool:
    """An accelerator hangs on a node of its own, which an even share might keep its worker from."""
    if settings.device != "auto" or settings.backend not in get_args(BuiltinBackend):
        return settings.device == "cpu"
    from stanchion_worker.backends.builtin import find_device  # loads torch

    return settings.backend == "cpu" or find_device("auto").type == "cpu"
