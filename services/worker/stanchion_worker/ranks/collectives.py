"""The collectives, on torch.distributed: gloo between CPUs, NCCL or HCCL between accelerators."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import Store, TCPStore  # where their types are declared

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.builtin import find_device
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import Shard, scaled

# One rank can load for an hour longer than another. A lost rank is noticed on its link instead,
# and a stuck step by the worker.
_PATIENCE = timedelta(days=1)
_LIBRARIES = {"cuda": "nccl", "npu": "hccl"}
# HCCL heeds only these, in seconds, and by default gives up after 1,836 and 120. They are the most
# that it takes on every kind of card.
_HCCL_PATIENCE = {"HCCL_EXEC_TIMEOUT": "17340", "HCCL_CONNECT_TIMEOUT": "7200"}
# Torch 2.13 renames it, and warns of the old name.
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor


def host_store(host: str) -> TCPStore:
    """Left to itself, torch's store would listen on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    return TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def reach_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, timeout=_PATIENCE)


def join(
    store: Store,
    rank: int,
    num_ranks: int,
    own_host: str,
    device: torch.device,
    num_stages: int = 1,
) -> Shard:
    """Returns once every rank has called it. `rank` and `num_ranks` count those of all stages."""
    place = _Place(rank, num_ranks, num_stages)
    others: _HostCollectives | _DeviceCollectives
    if device.type == "cpu":
        others = _HostCollectives(store, place, own_host)
    else:
        others = _DeviceCollectives(store, place, device)
    return Shard(
        rank=place.peers.index(rank),
        num_ranks=place.stage_size,
        collectives=others if place.stage_size > 1 else None,
        stage=rank // place.stage_size,
        num_stages=num_stages,
        pipeline=others if num_stages > 1 else None,
    )


def claim_device(settings: WorkerSettings, rank: int) -> torch.device:
    """Makes this rank's card the process's current one, which is where a backend loads."""
    kind = "cpu" if settings.backend == "cpu" else find_device(settings.device).type
    if kind == "cpu":
        return torch.device(kind)
    if settings.spread_workers and settings.workers > 1 and settings.worker_index is None:
        raise StartupError("--spread-workers needs --worker-index, to know which devices to take")
    if kind == "npu":  # before CANN starts, and reads them
        for name, seconds in _HCCL_PATIENCE.items():
            os.environ.setdefault(name, seconds)
    runtime = torch.get_device_module(kind)
    index = settings.first_accelerator + settings.local_ranks.index(rank)
    if index >= (count := runtime.device_count()):
        remedy = f"lower {settings.group_flags}, or add hosts with --nnodes"
        if settings.first_accelerator:
            remedy = "lower --data-parallel-size, or share the devices by --workers alone"
        raise StartupError(
            f"each rank needs a {kind} device of its own, and this host has {count}; {remedy}"
        )
    runtime.set_device(index)
    return torch.device(kind, index)


@dataclass(frozen=True)
class _Place:
    rank: int
    num_ranks: int
    num_stages: int

    @property
    def stage_size(self) -> int:
        return self.num_ranks // self.num_stages

    @property
    def stages(self) -> list[range]:
        return [scaled(range(i, i + 1), self.stage_size) for i in range(self.num_stages)]

    @property
    def peers(self) -> range:
        return self.stages[self.rank // self.stage_size]

    @property
    def successor(self) -> int:
        return (self.rank + self.stage_size) % self.num_ranks

    @property
    def predecessor(self) -> int:
        return (self.rank - self.stage_size) % self.num_ranks


class _HostCollectives:
    def __init__(self, store: Store, place: _Place, own_host: str) -> None:
        # Only these options bind gloo to one address. By default it takes the host name's.
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=own_host)]
        options._timeout, options._threads = _PATIENCE, 1
        self._group = gloo(store, place.rank, place.num_ranks, options)
        self._place, self._peers = place, place.peers

    def gather(self, x: Tensor) -> Tensor:
        return self._gather(x, self._peers)

    def sum(self, x: Tensor) -> Tensor:
        """In rank order. The order of gloo's own sum depends on a row's place in the batch."""
        total, *others = self.gather(x).unbind()
        for part in others:
            total += part
        return total

    def minimum(self, value: int) -> int:
        return int(self._gather(torch.tensor([value]), range(self._place.num_ranks)).min())

    def send(self, x: Tensor) -> None:
        if x.numel():
            self._group.send([x.contiguous()], self._place.successor, 0).wait()

    def receive(self, into: Tensor) -> None:
        if into.numel():
            self._group.recv([into], self._place.predecessor, 0).wait()

    def _gather(self, x: Tensor, ranks: range) -> Tensor:
        """Straight to each rank. Gloo's own gather goes round a ring, on a thread of its own."""
        parts = x.new_empty(len(ranks), *x.shape)
        others = dict(zip(ranks, parts.unbind(), strict=True))
        own = others.pop(self._place.rank).copy_(x)
        if x.numel():
            transfers = [self._group.recv([part], other, 0) for other, part in others.items()]
            transfers += [self._group.send([own], other, 0) for other in others]
            for transfer in transfers:
                transfer.wait()
        return parts


class _DeviceCollectives:
    """Only `minimum` waits on the host, so a graph can capture the others."""

    def __init__(self, store: Store, place: _Place, device: torch.device) -> None:
        library = _LIBRARIES[device.type]
        if not distributed.is_backend_available(library):
            raise StartupError(f"this build of torch has no {library}, which several ranks need")
        distributed.init_process_group(
            library, store=store, rank=place.rank, world_size=place.num_ranks, timeout=_PATIENCE
        )
        self._place, self._device = place, device
        self._stage = None  # torch's name for all ranks
        if 1 < place.stage_size < place.num_ranks:
            # Every rank must take part in making each stage's group.
            groups = {x: distributed.new_group(list(x), _PATIENCE) for x in place.stages}
            self._stage = groups[place.peers]
        self._connect()

    def gather(self, x: Tensor) -> Tensor:
        return _gather_among(self._stage, self._place.stage_size, x)

    def sum(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        if x.numel():
            distributed.all_reduce(x, group=self._stage)
        return x

    def minimum(self, value: int) -> int:
        own = torch.tensor([value], device=self._device)
        return int(_gather_among(None, self._place.num_ranks, own).cpu().min())

    def send(self, x: Tensor) -> None:
        if x.numel():
            distributed.send(x.contiguous(), self._place.successor)

    def receive(self, into: Tensor) -> None:
        if into.numel():
            distributed.recv(into, self._place.predecessor)

    def _connect(self) -> None:
        """Each communicator takes buffers at its first use, which must precede the pool's."""
        self.minimum(0)
        token = torch.zeros(1, device=self._device)
        if self._stage is not None:
            self.sum(token)
        if self._place.num_stages > 1:
            turns = [self.receive, self.send]
            for transfer in reversed(turns) if 0 in self._place.peers else turns:
                transfer(token)


def _gather_among(group: Any, num_ranks: int, x: Tensor) -> Tensor:
    parts = x.new_empty(num_ranks, *x.shape)
    if x.numel():
        _all_gather(parts.flatten(0, 1), x.contiguous(), group)
    return parts
