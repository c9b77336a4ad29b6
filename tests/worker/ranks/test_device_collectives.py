"""The code that drives NCCL and HCCL, with gloo in their place and a process for each rank."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.link import LOOPBACK
from stanchion_worker.settings import WorkerSettings

ROWS = torch.arange(6.0).view(2, 3).T
SHAPES = (2, 1), (2, 2), (3, 3), (4, 2)  # ranks in all, and stages


def check_rank(store, rank, num_ranks, num_stages):
    place = collectives._Place(rank, num_ranks, num_stages)
    group = collectives._DeviceCollectives(store, place, torch.device("cpu"))
    size = num_ranks // num_stages
    if size > 1:
        parts = torch.stack([ROWS + peer for peer in range(rank - rank % size, num_ranks)[:size]])
        assert torch.equal(group.gather(ROWS + rank), parts)
        assert torch.equal(group.sum(ROWS + rank), parts.sum(0))
        assert group.gather(ROWS[:0]).shape == (size, 0, 2)
    if num_stages > 1:
        received = torch.empty(3, 2)
        if rank < size:
            group.send(ROWS[:0])  # which nobody waits for
            group.send(ROWS + rank)
        group.receive(received)
        if rank >= size:
            group.send(ROWS + rank)
        assert torch.equal(received, ROWS + (rank - size) % num_ranks)
    assert group.minimum(7 - rank) == 8 - num_ranks
    torch.distributed.destroy_process_group()


def test_a_stage_sums_and_gathers_rows_go_round_the_stages_and_all_ranks_share_a_minimum():
    store = collectives.host_store(LOOPBACK)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-W", "error::FutureWarning", __file__, str(store.port)]
    subprocess.run(command, env=env, check=True, timeout=120)


@pytest.mark.parametrize("given", [{}, {"HCCL_EXEC_TIMEOUT": "204"}], ids=["ours", "the user's"])
def test_hccl_is_told_to_wait_before_a_card_is_taken_unless_the_user_has_told_it(
    monkeypatch, given
):
    seen = []
    runtime = SimpleNamespace(
        device_count=lambda: 2, set_device=lambda _: seen.append(dict(os.environ))
    )
    settings = WorkerSettings(model="m", device="npu", tensor_parallel_size=2)
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(collectives, "find_device", lambda kind: SimpleNamespace(type=kind))
    stand_in = SimpleNamespace(get_device_module=lambda _: runtime, device=lambda *place: place)
    monkeypatch.setattr(collectives, "torch", stand_in)
    assert collectives.claim_device(settings, 1) == ("npu", 1)
    assert seen == [{"HCCL_EXEC_TIMEOUT": "17340", "HCCL_CONNECT_TIMEOUT": "7200"} | given]


def run_rank(port, rank):
    store = collectives.reach_store(LOOPBACK, port)
    for num_ranks, num_stages in SHAPES:
        if rank < num_ranks:
            own = torch.distributed.PrefixStore(f"{num_ranks} in {num_stages}", store)
            check_rank(own, rank, num_ranks, num_stages)


if __name__ == "__main__":
    collectives._LIBRARIES["cpu"] = "gloo"
    ranks = [  # forked, so that torch is imported once
        torch.multiprocessing.get_context("fork").Process(
            target=run_rank, args=(int(sys.argv[1]), rank), daemon=True
        )
        for rank in range(4)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(20)
        assert each.exitcode == 0
