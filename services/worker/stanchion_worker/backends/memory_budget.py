"""Whether the weights fit, and how many KV blocks the pool gets."""

import torch
from msgspec.structs import replace

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_worker.backends.pool_agreement import agree_on_share
from stanchion_worker.pool_claim import CPU_POOL_SHARE, PoolClaim, take_alone
from stanchion_worker.runner import RunnerOptions


def check_weights_fit(
    num_bytes: int, device: torch.device, options: RunnerOptions, is_quantised: bool = False
) -> None:
    free = _free_bytes(device, options)
    if device.type == "cpu":  # no rank loads until all have told theirs, and so have measured
        num_bytes = options.shard.sum_on_host(num_bytes, options.num_local_ranks)
    if num_bytes <= free:
        return
    if is_quantised:
        remedy = "or use a smaller model or one with fewer bits a weight"
    else:
        has_int8 = device.type == "cpu" and options.quantization != "int8"
        flag = "--quantization int8 or int4" if has_int8 else "--quantization int4"
        remedy = f"or use a smaller model, a quantised checkpoint or {flag}"
    if options.claim_pool and device.type != "cpu":
        remedy += ". If other models hold it, unload one or start them with --kv-cache-memory"
    raise StartupError(
        f"the weights need {_size(num_bytes)} but {_size(free)} of {device.type} memory is "
        f"free; free some, {remedy}"
    )


def count_blocks(
    block_bytes: int,
    workspace_bytes: int,
    device: torch.device,
    options: RunnerOptions,
    weight_bytes: int,
    least_blocks: int = 1,
) -> int:
    """Call this once the weights are loaded. Beside other models it wants `least_blocks`."""

    def spare_bytes() -> int:
        return max(_free_bytes(device, options) - workspace_bytes - options.reserved_bytes, 0)

    def alone_bytes() -> int:
        if options.kv_cache_bytes is not None:
            return int(options.kv_cache_bytes)
        share = _share_bytes(device, options, weight_bytes)
        if device.type != "cpu":  # where the share is all that the worker has
            share -= options.reserved_bytes
        return min(max(share - workspace_bytes, 0), spare_bytes())

    needs = {
        "step_bytes": workspace_bytes,
        "draft_bytes": options.reserved_bytes,
        "least_bytes": int(least_blocks * block_bytes / options.pool_share),
    }
    claim_pool = options.claim_pool or take_alone
    granted = claim_pool(lambda: replace(measure(device), alone_bytes=alone_bytes(), **needs))
    free = spare_bytes()
    if (pool_bytes := options.kv_cache_bytes) is None:
        pool_bytes = int(granted * options.pool_share)
    elif options.accepts_less_cache:
        pool_bytes = min(pool_bytes, free)
    elif pool_bytes > free:
        raise StartupError(
            f"--kv-cache-memory is {_size(pool_bytes)} but {_size(free)} is free beside the "
            "weights; give less"
        )
    if pool_bytes < block_bytes:
        is_share_of_device = device.type != "cpu" and options.kv_cache_bytes is None
        raise StartupError(
            f"the KV pool of {_size(pool_bytes)} is smaller than one block of "
            f"{_size(block_bytes)}; free some memory or raise "
            + ("--gpu-memory-utilization" if is_share_of_device else "--kv-cache-memory")
        )
    return pool_bytes // block_bytes


def measure(device: torch.device) -> PoolClaim:
    """A claim that says only what is free."""
    if device.type == "cpu":
        return PoolClaim(device="cpu", free_bytes=machine.available_memory_bytes())
    free, total = torch.get_device_module(device).mem_get_info(device)
    return PoolClaim(device=device.type, free_bytes=free, total_bytes=total)


def _share_bytes(device: torch.device, options: RunnerOptions, weight_bytes: int) -> int:
    """For one worker's pool and steps."""
    num_workers, utilization = options.num_local_workers, options.gpu_memory_utilization
    if device.type != "cpu" and not options.shares_accelerators:
        num_workers = 1

    def agreed(proposal: int, *key: object) -> int:
        if num_workers == 1:
            return proposal
        return agree_on_share(proposal, str(device), options.shard.group_rank, num_workers, *key)

    share = _free_bytes(device, options) // num_workers
    if device.type == "cpu":  # where another model's weights may leave far less
        share = int(share * CPU_POOL_SHARE / options.num_local_ranks)
        return agreed(share, options.folder, weight_bytes)
    # With the weights, since the others may have other models, and may not have loaded them.
    total = measure(device).total_bytes
    share = min(share + weight_bytes, int(total * utilization / num_workers))
    return agreed(share, utilization) - weight_bytes


def _free_bytes(device: torch.device, options: RunnerOptions) -> int:
    memory = measure(device)
    return max(
        int(memory.free_bytes - memory.total_bytes * (1 - options.gpu_memory_utilization)), 0
    )


def _size(num_bytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if num_bytes >= scale:
            return f"{num_bytes / scale:.1f} {unit}"
    return f"{num_bytes} bytes"
