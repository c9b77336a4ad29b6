"""The code that drives NCCL and HCCL, with gloo in their place and a process for each rank."""

import os
import subprocess
import sys

import torch

from stanchion_worker.ranks import collectives
from stanchion_worker.ranks.link import LOOPBACK


def check_rank(rank, store):
    collectives._LIBRARIES["cpu"] = "gloo"
    group = collectives._DeviceCollectives(store, rank, 2, torch.device("cpu"))
    rows = torch.arange(6.0).view(2, 3).T
    assert torch.equal(group.gather(rows + rank), torch.stack([rows, rows + 1]))
    assert torch.equal(group.sum(rows + rank), 2 * rows + 1)
    assert group.gather(rows[:0]).shape == (2, 0, 2)
    assert group.minimum(7 - rank) == 6
    torch.distributed.destroy_process_group()


def test_both_ranks_get_the_sum_the_parts_and_the_minimum():
    store = collectives.host_store(LOOPBACK)
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, __file__, str(store.port)], env=env, check=True, timeout=120)


if __name__ == "__main__":
    rank = 0 if (child := os.fork()) else 1  # so that torch is imported once
    check_rank(rank, collectives.reach_store(LOOPBACK, int(sys.argv[1])))
    assert not child or os.waitpid(child, 0)[1] == 0
