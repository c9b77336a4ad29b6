"""How well and how fast the scheduler places: `python -m benchmarks.routing TRACE`."""

import asyncio
import gc
import sys
import time
from pathlib import Path

import uvloop

from stanchion_scheduler.service import SchedulerService
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.bus.nats import NatsBus
from stanchion_shared.hints.redis import RedisHints
from stanchion_shared.wire.messages import Submit
from tests.harness import builders
from tests.harness.servers import Nats, Redis, eventually
from tests.scheduler import fleet_simulation as simulation
from tests.scheduler.peers import FakeGateway, FakeWorker


async def report_quality(path):
    print("| Workers | Shared blocks | Routed | Pooled | Round-robin | Busiest / mean |")
    for num_workers in (8, 256):
        for num_shared in (0, 8):
            requests = simulation.read_trace(path, num_shared)
            routed = await simulation.routed(requests, num_workers)
            pooled = simulation.pooled(requests, num_workers)
            in_turn = simulation.round_robin(requests, num_workers)
            rates = " | ".join(f"{each.hit_rate:.1%}" for each in (routed, pooled, in_turn))
            print(f"| {num_workers} | {num_shared} | {rates} | {routed.imbalance:.2f} |")


async def report_speed(path, nats, redis, num_workers):
    """The stand-ins for the gateway and the workers share the scheduler's core."""
    own_bus, bus, hints = NatsBus(nats.url), NatsBus(nats.url), RedisHints(redis.url)
    await eventually(lambda: bus.is_connected and own_bus.is_connected)
    scheduler = SchedulerService(own_bus, hints, SchedulerSettings(max_queued_tokens=10**9))
    gateway = FakeGateway(bus)
    workers = [FakeWorker(bus, finishes_at_once=True) for _ in range(num_workers)]
    for service in (scheduler, gateway, *workers):
        await service.start()
    await eventually(lambda: len(scheduler.roster.members("worker")) == num_workers)

    attempts = [builders.attempt(ids, gateway=gateway.id) for _, ids in simulation.read_trace(path)]
    gc.freeze()  # the trace is no part of what is measured
    started_at = time.perf_counter()
    for count, attempt in enumerate(attempts):
        gateway.send(scheduler.id, Submit([attempt]))
        while count - len(gateway.placed) > 256:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
    await eventually(lambda: len(gateway.placed) == len(attempts), 120)
    rate = len(attempts) / (time.perf_counter() - started_at)
    blind = scheduler.registry.get_sample_value(
        "stanchion_scheduler_placements_total", {"cache": "unknown"}
    )
    print(f"{num_workers} workers: {rate:.0f} placements a second, {blind or 0:.0f} by load alone")
    for service in (scheduler, gateway, *workers):
        await service.stop()
    for connection in (bus, own_bus, hints):
        await connection.close()


if __name__ == "__main__":
    trace = Path(sys.argv[1])
    for fleet_size in (8, 256):
        with Nats() as nats_server, Redis() as redis_server:
            uvloop.run(report_speed(trace, nats_server, redis_server, fleet_size))
    uvloop.run(report_quality(trace))
