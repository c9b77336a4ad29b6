"""The worker's own bookkeeping, without an engine."""

from stanchion_shared.bus import EmbeddedBus, Envelope
from stanchion_shared.service.roster import LEASE_S
from stanchion_shared.wire.messages import Assign
from stanchion_worker.service.worker import WorkerService
from stanchion_worker.settings import WorkerSettings
from tests.harness import builders


async def test_schedulers_that_no_longer_assign_are_forgotten():
    worker = WorkerService(EmbeddedBus(), WorkerSettings(model="model"))
    worker.clock = clock = builders.Clock()
    for number in range(10):
        clock.now += LEASE_S * 0.6
        worker.receive(Envelope(Assign(f"scheduler{number}", 1, builders.attempt([1]), 1)))
        worker.tick()
    assert list(worker._assigned) == ["scheduler8", "scheduler9"]
