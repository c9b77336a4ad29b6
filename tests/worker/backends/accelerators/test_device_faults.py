"""Sizing an accelerator's pool, running out of its memory, and losing its context."""

from functools import partial

import pytest
import torch

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.backends import memory_budget
from stanchion_worker.backends.builtin import choose_npu
from stanchion_worker.boot import generator
from stanchion_worker.runner import DeviceError, RunnerOptions
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.shard import Shard
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios, torch_npu_stand_in
from tests.worker.backends.stepping import random_tokens

MIB, GIB = 2**20, 2**30
BLOCK_BYTES = 128 * 2 * 2 * 2 * 128 * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"head_dim": 128, "num_attention_heads": 2}
    return write_llama(tmp_path_factory.mktemp("model"), dtype=torch.float16, **shape)


@pytest.fixture
def load(npu, folder):
    return partial(scenarios.load_on, choose_npu, npu, folder, kv_cache_bytes=8 * BLOCK_BYTES)


@pytest.fixture
def before_swiglu(monkeypatch):
    """Installs a function that sees the number of rows, in the middle of each step."""
    swiglu = torch_npu_stand_in.npu_swiglu

    def install(hook):
        def hooked(x):
            hook(len(x))
            return swiglu(x)

        monkeypatch.setattr(torch_npu_stand_in, "npu_swiglu", hooked)

    return install


@pytest.fixture
def poison(monkeypatch):
    def fail(*_):
        monkeypatch.setattr(torch.cpu, "synchronize", fail)
        raise RuntimeError("an illegal memory access was encountered\nAdvice follows.")

    return fail


def fail_above(limit, error):
    def hook(num_rows):
        if num_rows > limit:
            raise error

    return hook


def test_the_profiling_step_measures_what_the_largest_step_takes(load, before_swiglu, monkeypatch):
    taken, workspaces = [0], []

    def count_blocks(block_bytes, workspace_bytes, *_):
        workspaces.append(workspace_bytes)
        return 8

    before_swiglu(lambda num_rows: taken.append(num_rows * MIB))
    monkeypatch.setattr(torch.cpu, "mem_get_info", lambda _: (GIB - max(taken), GIB))
    monkeypatch.setattr(torch.cpu, "empty_cache", lambda: taken.__init__([0]))
    monkeypatch.setattr("stanchion_worker.model_runner.count_blocks", count_blocks)
    load(enforce_eager=True)
    load()  # graphs are allowed their rows' share of it
    step, clearing = 512 * MIB - 4 * BLOCK_BYTES, 128 * MIB
    assert workspaces == [step + clearing, step * 3 // 2 + clearing]


def test_the_pool_is_what_the_utilization_leaves_beside_weights_and_workspace(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * GIB, 80 * GIB))

    def pool_gib(utilization):
        options = RunnerOptions(folder=folder, gpu_memory_utilization=utilization)
        return memory_budget.count_blocks(GIB, 2 * GIB, torch.device("cuda"), options, 16 * GIB)

    assert (pool_gib(1), pool_gib(0.5)) == (62, 22)
    with pytest.raises(StartupError, match="raise --gpu-memory-utilization"):
        pool_gib(0.2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_restarted_engine_gets_the_pool_that_it_had(folder, device, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)
    options = RunnerOptions(folder=folder, gpu_memory_utilization=1, num_local_workers=2)

    def pool_gib(free_gib):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, 80 * GIB))
        monkeypatch.setattr(machine, "available_memory_bytes", lambda: free_gib * GIB)
        return memory_budget.count_blocks(GIB, 0, torch.device(device), options, 8 * GIB)

    first = pool_gib(72)  # before the other has loaded its weights
    assert first == {"cpu": 9, "cuda": 32}[device]
    assert pool_gib(64 - first) == first


def test_workers_of_different_models_take_equal_shares_of_a_device(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path)

    def pool_gib(folder, weight_gib, free_gib):
        options = RunnerOptions(folder=folder, gpu_memory_utilization=1, num_local_workers=2)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, 80 * GIB))
        return memory_budget.count_blocks(GIB, 0, torch.device("cuda"), options, weight_gib * GIB)

    assert (pool_gib(folder, 8, 72), pool_gib(tmp_path, 16, 24)) == (32, 24)


def test_ranks_divide_a_hosts_memory_but_each_has_a_whole_accelerator(folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (64 * GIB, 80 * GIB))
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 64 * GIB)
    monkeypatch.setattr(generator, "find_backend", lambda _: lambda options: options)
    settings = WorkerSettings(
        model="m", device="cuda", tensor_parallel_size=8, gpu_memory_utilization=1
    )
    options = generator.load_shard(settings, folder, Shard(0, 8))
    assert memory_budget.count_blocks(GIB, 0, torch.device("cuda"), options, 16 * GIB) == 64
    assert memory_budget.count_blocks(GIB, 0, torch.device("cpu"), options, 16 * GIB) == 2


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("NPU out of memory. Tried")],
)
def test_a_step_that_runs_out_of_memory_is_retried_smaller(
    load, folder, before_swiglu, caplog, error
):
    rig = scenarios.rig_for(load())
    before_swiglu(fail_above(40, error))
    prompts = [random_tokens(60) + random_tokens(50, seed) for seed in (1, 2, 3)]
    asked = {rig.add(each, 3, sampling=Sampling(num_top_logprobs=0)): each for each in prompts}
    rig.finish()
    scenarios.check_against_portable(rig, folder, asked, 0.02)
    assert "ran out of memory" in caplog.text


def test_running_out_of_memory_while_loading_names_the_flags(load, before_swiglu):
    before_swiglu(fail_above(300, torch.OutOfMemoryError()))
    with pytest.raises(StartupError, match="lower --max-num-batched-tokens"):
        load()


def test_an_error_that_leaves_the_device_usable_fails_one_sequence(load, before_swiglu):
    rig = scenarios.rig_for(load())
    before_swiglu(fail_above(40, RuntimeError("invalid argument")))
    long, short = rig.add(random_tokens(60, 1)), rig.add(random_tokens(9, 2))
    rig.finish()
    assert (list(rig.failures), len(rig.tokens(short))) == ([long], 4)


def test_a_poisoned_context_ends_the_engine(load, before_swiglu, poison):
    rig = scenarios.rig_for(load())
    before_swiglu(poison)
    with pytest.raises(DeviceError, match=r"illegal memory access was encountered$"):
        rig.run(random_tokens(9))


def test_a_kernel_that_poisons_the_self_check_is_named(load, before_swiglu, poison):
    before_swiglu(poison)
    with pytest.raises(StartupError, match="self-check of swiglu; --backend portable"):
        load()
