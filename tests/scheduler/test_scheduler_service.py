import asyncio

import pytest

from stanchion_scheduler.service import SchedulerService
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.bus import EmbeddedBus
from stanchion_shared.hints import MemoryHints
from stanchion_shared.wire.adapters import Adapter
from stanchion_shared.wire.hashing import routing_hashes, with_images
from stanchion_shared.wire.images import ImageSpan
from stanchion_shared.wire.messages import CacheEvent, Cancel, Submit
from stanchion_shared.wire.speech import Audio
from tests.harness import builders
from tests.harness.servers import eventually
from tests.scheduler.peers import FakeGateway, FakeWorker

PREFIX = list(range(1000, 1400))


class Fleet:
    def __init__(self):
        self.bus, self.hints, self.services = EmbeddedBus(), MemoryHints(), []

    async def add(self, service):
        self.services.append(service)
        await service.start()
        return service

    async def add_scheduler(self, **settings):
        return await self.add(SchedulerService(self.bus, self.hints, SchedulerSettings(**settings)))

    async def add_worker(self, **options):
        worker = await self.add(FakeWorker(self.bus, **options))
        await eventually(lambda: self.scheduler.roster.get(worker.id))
        return worker

    def submit(self, prompt_ids, scheduler=None, is_admitted=False, **fields):
        attempt = builders.attempt(prompt_ids, gateway=self.gateway.id, **fields)
        self.gateway.send((scheduler or self.scheduler).id, Submit([attempt], is_admitted))
        return attempt

    async def worker_of(self, attempt):
        await eventually(lambda: attempt.id in self.gateway.placed)
        return self.gateway.placed[attempt.id]


@pytest.fixture
async def fleet():
    fleet = Fleet()
    fleet.gateway = await fleet.add(FakeGateway(fleet.bus))
    fleet.scheduler = await fleet.add_scheduler(max_queued_tokens=2000)
    yield fleet
    for service in fleet.services:
        await service.stop()


async def test_a_burst_with_one_prefix_gathers_on_few_workers(fleet):
    for _ in range(8):
        await fleet.add_worker()
    first = fleet.submit([*PREFIX, 1])
    holder = await fleet.worker_of(first)
    burst = [fleet.submit([*PREFIX, suffix]) for suffix in range(2, 6)]
    assert {await fleet.worker_of(attempt) for attempt in burst} == {holder}


async def test_a_short_prompt_returns_to_its_worker(fleet):
    for _ in range(3):
        await fleet.add_worker(finishes_at_once=True)
    assert len({await fleet.worker_of(fleet.submit([1, 2, 3, 4])) for _ in range(6)}) == 1


async def test_replicas_place_by_each_others_records(fleet):
    other = await fleet.add_scheduler()
    for _ in range(4):
        await fleet.add_worker(finishes_at_once=True)
    await fleet.worker_of(fleet.submit([9] * 50))
    holder = await fleet.worker_of(fleet.submit(PREFIX))
    assert await fleet.worker_of(fleet.submit(PREFIX, scheduler=other)) == holder


async def test_a_prompt_goes_to_the_worker_that_has_a_snapshot_of_it(fleet):
    workers = [await fleet.add_worker(resumes_anywhere=False) for _ in range(4)]
    snapshot = routing_hashes(builders.attempt(PREFIX).prefix_key(), PREFIX)[-2:-1]
    await fleet.hints.apply(CacheEvent(workers[2].id, workers[2].id, 1, snapshot, is_reset=True))
    assert await fleet.worker_of(fleet.submit(PREFIX)) == workers[2].id


async def test_a_prompt_goes_to_the_worker_that_has_seen_its_image(fleet):
    workers = [await fleet.add_worker(finishes_at_once=True) for _ in range(3)]
    images = [(ImageSpan(digit * 64, 20, 300),) for digit in "abc"]
    for worker, spans in zip(workers, images, strict=True):
        hashes = routing_hashes(builders.attempt(PREFIX).prefix_key(), with_images(PREFIX, spans))
        await fleet.hints.apply(CacheEvent(worker.id, worker.id, 1, hashes, is_reset=True))
    for index in (2, 2, 0, 1):
        attempt = fleet.submit(PREFIX, images=images[index])
        assert await fleet.worker_of(attempt) == workers[index].id


async def test_audio_goes_to_the_worker_that_has_heard_it_whatever_its_prompt(fleet):
    workers = [await fleet.add_worker() for _ in range(3)]
    heard = builders.attempt([1], audio=Audio("heard")).prefix_key().root_hash()
    await fleet.hints.apply(CacheEvent(workers[1].id, workers[1].id, 1, [heard], is_reset=True))
    for seed in range(4):
        attempt = fleet.submit([seed] * 4, audio=Audio("heard"))
        assert await fleet.worker_of(attempt) == workers[1].id
    assert await fleet.worker_of(fleet.submit([0] * 4, audio=Audio("new"))) != workers[1].id


async def test_an_adapter_draws_requests_to_its_holder_until_that_is_busy(fleet):
    workers = [await fleet.add_worker() for _ in range(3)]
    workers[2].adapters = frozenset({"held"})
    workers[2].finish_all()
    adapter = Adapter("held", "/folder")
    chosen = [await fleet.worker_of(fleet.submit([n] * 20, adapter=adapter)) for n in range(16)]
    assert chosen[:4] == [workers[2].id] * 4
    assert len(set(chosen)) > 1


async def test_a_burst_for_an_adapter_that_nobody_holds_gathers_on_one_worker(fleet):
    for _ in range(4):
        await fleet.add_worker()
    burst = [fleet.submit([n] * 20, adapter=Adapter("new", "/folder")) for n in range(4)]
    assert len({await fleet.worker_of(attempt) for attempt in burst}) == 1


async def test_a_hot_prefix_spreads_once_its_worker_is_full(fleet):
    workers = [await fleet.add_worker(max_num_sequences=2) for _ in range(2)]
    for _ in range(4):
        await fleet.worker_of(fleet.submit(PREFIX))
    assert [len(worker.received) for worker in workers] == [2, 2]


async def test_a_store_that_hangs_is_given_up(fleet):
    fleet.hints.match = lambda *_: asyncio.Event().wait()
    workers = {(await fleet.add_worker()).id for _ in range(2)}
    assert {await fleet.worker_of(fleet.submit([seed] * 100)) for seed in range(4)} == workers


async def test_a_gap_in_the_cache_events_asks_for_a_snapshot(fleet):
    worker = await fleet.add_worker()
    worker.send_to_all("scheduler", CacheEvent(worker.id, worker.id, 7, [b"hash"]))
    await eventually(lambda: worker.num_snapshots_asked == 1)


async def test_an_attempt_goes_only_where_it_can_run_and_blocks_no_other(fleet):
    plain = await fleet.add_worker()
    special = fleet.submit(PREFIX, features=frozenset({"new"}))
    assert await fleet.worker_of(fleet.submit(PREFIX)) == plain.id
    await fleet.add_worker(model="other", features=frozenset({"new"}))
    able = await fleet.add_worker(features=frozenset({"new"}))
    assert await fleet.worker_of(special) == able.id


async def test_a_resumed_attempt_keeps_its_weights_and_its_arithmetic(fleet):
    await fleet.add_worker(weights_id="other")
    await fleet.add_worker(fingerprint="other")
    same = await fleet.add_worker()
    fields = {"weights_id": "weights", "preferred_fingerprint": "fingerprint"}
    assert {await fleet.worker_of(fleet.submit([n] * 99, **fields)) for n in range(4)} == {same.id}


async def test_only_one_suspect_runs_at_a_time(fleet):
    workers = [await fleet.add_worker() for _ in range(2)]
    first, second = (fleet.submit([n], is_suspect=True) for n in (1, 2))
    await fleet.worker_of(first)
    await fleet.worker_of(fleet.submit([3]))
    assert second.id not in fleet.gateway.placed
    for worker in workers:
        worker.finish_all()
    await fleet.worker_of(second)


async def test_the_bound_refuses_new_work_of_that_tenant_only(fleet):
    queued = [fleet.submit(PREFIX, tenant="heavy") for _ in range(5)]
    queued += [fleet.submit(PREFIX, tenant="light"), fleet.submit([1] * 5000, tenant="large")]
    queued.append(fleet.submit(PREFIX, tenant="heavy", is_admitted=True))
    refused = fleet.submit(PREFIX, tenant="heavy")
    await eventually(lambda: fleet.gateway.failed)
    assert {id_: p.status for id_, p in fleet.gateway.failed.items()} == {refused.id: 429}
    worker = await fleet.add_worker(finishes_at_once=True)
    await eventually(lambda: len(worker.received) == len(queued))


async def test_tenants_take_turns_and_resumed_attempts_go_first(fleet):
    for tenant in "aaaabb":
        fleet.submit([1] * 100, tenant=tenant)
    fleet.submit([1] * 100, tenant="r", is_admitted=True, number=1)
    worker = await fleet.add_worker(max_num_sequences=1, finishes_at_once=True)
    await eventually(lambda: len(worker.received) == 7)
    assert "".join(attempt.tenant for attempt in worker.received) == "rababaa"


async def test_repeated_superseded_and_cancelled_attempts_are_not_placed(fleet):
    for number in (0, 1, 1, 0):
        fleet.submit([1], sequence_id="x", number=number)
    fleet.gateway.send(fleet.scheduler.id, Cancel([fleet.submit([2]).id]))
    last = fleet.submit([3])
    worker = await fleet.add_worker()
    await eventually(lambda: last in worker.received)
    assert [attempt.id for attempt in worker.received] == [("x", 1), last.id]


async def test_one_long_prompt_does_not_close_a_worker(fleet):
    worker = await fleet.add_worker()
    await fleet.worker_of(fleet.submit([1] * 8000))
    assert await fleet.worker_of(fleet.submit([2])) == worker.id


async def test_background_work_leaves_room_and_goes_last(fleet):
    worker = await fleet.add_worker(max_num_sequences=4)
    bulk = [fleet.submit([n], is_background=True) for n in range(8)]
    await fleet.worker_of(bulk[2])
    first = fleet.submit([100])
    await fleet.worker_of(first)
    assert worker.received == [*bulk[:3], first]

    others = [fleet.submit([n]) for n in range(101, 105)]
    await fleet.worker_of(others[2])
    assert worker.received[4:] == others[:3]  # as many as if there were no background work
    worker.finish_all()
    await eventually(lambda: len(worker.received) == 10)
    assert worker.received[7:] == [others[3], *bulk[3:5]]


async def test_a_background_backlog_keeps_no_interactive_request_out(fleet):
    worker = await fleet.add_worker()
    bulk = [
        fleet.submit([n] * length, is_background=True, is_admitted=True)
        for n, length in enumerate([1, 1, 1, 5000])
    ]
    await fleet.worker_of(bulk[-1])
    assert await fleet.worker_of(fleet.submit([9])) == worker.id


async def test_background_work_does_not_drive_a_request_from_its_prefix(fleet):
    workers = [await fleet.add_worker() for _ in range(2)]
    holder = await fleet.worker_of(fleet.submit(PREFIX))
    fields = {"is_background": True, "is_admitted": True, "preferred_worker": holder}
    for attempt in [fleet.submit([n], **fields) for n in range(50)]:
        assert await fleet.worker_of(attempt) == holder
    assert await fleet.worker_of(fleet.submit([*PREFIX, 1])) == holder
    [other] = [worker.id for worker in workers if worker.id != holder]
    assert await fleet.worker_of(fleet.submit([99])) == other


async def test_models_and_tenants_that_have_gone_are_forgotten(fleet):
    worker = await fleet.add_worker(finishes_at_once=True)
    for tenant in "abc":
        await fleet.worker_of(fleet.submit([1], tenant=tenant))
    fleet.scheduler.tick()
    assert not fleet.scheduler._queues["model"].interactive._tenants
    await worker.stop()
    await eventually(lambda: not fleet.scheduler.roster.get(worker.id))
    fleet.scheduler.tick()
    assert not fleet.scheduler.heartbeat().queues
    assert not fleet.scheduler._placers


async def test_background_work_does_not_fill_the_interactive_queue(fleet):
    fleet.submit([1] * 1900, is_background=True)
    interactive = fleet.submit([2] * 1900)
    worker = await fleet.add_worker()
    assert await fleet.worker_of(interactive) == worker.id
