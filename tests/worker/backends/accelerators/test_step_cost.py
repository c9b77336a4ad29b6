"""The counter sees each kind of cost that a backend's test relies on it to see."""

import numpy as np
import torch

from stanchion_worker.backends.transfers import start_download, upload
from tests.worker.backends.accelerators.step_cost import StepCost


@torch.inference_mode()
def test_a_copy_of_the_pool_shows_but_a_write_into_it_counts_only_its_rows():
    pool, rows, slots = torch.zeros(100, 2, 8), torch.ones(3, 2, 8), torch.tensor([4, 1, 7])
    with StepCost().counting() as cost:
        pool[slots] = rows
    assert (cost.calls, cost.copied_bytes, cost.largest_bytes) == ({"index_put_": 1}, 192, 0)
    with StepCost().counting() as cost:
        pool[:, 1].reshape(-1)
    assert cost.copied_bytes == cost.largest_bytes == pool.nbytes // 2


@torch.inference_mode()
def test_each_way_of_reading_a_value_is_a_synchronisation():
    x = torch.arange(4)
    reads = x[0].item, x.tolist, x.cpu, x.nonzero, lambda: x[x > 1], lambda: bool(x[0])
    for read in (*reads, lambda: start_download(x)(), lambda: x.cpu().numpy()):
        with StepCost().counting() as cost:
            read()
        assert cost.synchronisations == 1


def test_transfers_are_counted_and_a_kernel_is_one_call():
    cost = StepCost()
    kernel = cost.kernel("mine", lambda x: torch.tensor(x.tolist()).repeat(2))
    with cost.counting():
        kernel(upload(np.zeros(5, np.int32), torch.device("cpu"))).cpu().numpy()
    assert cost.calls == {"mine": 1}
    assert (cost.uploaded_bytes, cost.downloaded_bytes, cost.copied_bytes) == (20, 80, 0)
