"""The worker's own bookkeeping, without an engine."""

from unittest.mock import AsyncMock, Mock

from stanchion_shared.bus import EmbeddedBus, Envelope
from stanchion_shared.service.roster import LEASE_S
from stanchion_shared.wire.adapters import ADAPTERS
from stanchion_shared.wire.messages import Assign, CheckAdapter, Returned
from stanchion_worker.engine.commands import Booted
from stanchion_worker.service.engine_link import EngineLink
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


async def live_until(monkeypatch, message):
    """An engine boots, and ends once its worker has received the message. Gives the bus's calls."""
    worker = WorkerService(bus := Mock(), WorkerSettings(model="model"))

    async def events():
        yield Booted(builders.card(features=frozenset({ADAPTERS})), builders.assets())
        worker.receive(Envelope(message))

    link = Mock(events=events, close=AsyncMock(), step_s=0.0)
    monkeypatch.setattr(EngineLink, "start", AsyncMock(return_value=link))
    await worker._run_engine()
    return bus


async def test_an_adapter_that_may_have_ended_the_engine_is_not_left_for_the_next(monkeypatch):
    bus = await live_until(monkeypatch, CheckAdapter("folder"))
    _, answer = bus.answer.call_args.args
    assert "ended while it read the adapter" in answer.problem.message


async def test_an_attempt_that_has_lost_its_adapter_on_the_way_is_declined(monkeypatch):
    attempt = builders.attempt([1], features=frozenset({ADAPTERS}))
    bus = await live_until(monkeypatch, Assign("scheduler", 1, attempt, 1))
    returned = [x.args[1] for x in bus.publish.call_args_list if isinstance(x.args[1], Returned)]
    assert returned == [Returned([attempt.id], "declined")]
