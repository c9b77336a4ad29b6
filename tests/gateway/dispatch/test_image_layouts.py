"""Asking for images' layouts, of workers that only answer that."""

import asyncio

import pytest

from stanchion_gateway.dispatch.image_layouts import ImageLayouts
from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.bus.embedded import EmbeddedBus
from stanchion_shared.errors import RequestError
from stanchion_shared.service.base import Service
from stanchion_shared.wire.messages import DescribeImage, Heartbeat, ImageDescribed
from tests.gateway.fake_fleet import MODEL, served_model
from tests.gateway.image_fleet import CAT, layout_of
from tests.harness.servers import eventually

CARD = served_model().card


class Describer(Service):
    role = "worker"

    def __init__(self, bus, card, answers):
        super().__init__(bus)
        self.card, self.answers, self.asked = card, answers, []

    def heartbeat(self):
        return Heartbeat(self.id, self.role, self.state, model=MODEL, card=self.card)

    def receive(self, envelope):
        if isinstance(question := envelope.message, DescribeImage):
            self.asked.append(question.digest)
            if self.answers:
                self.bus.answer(envelope, ImageDescribed(layout_of(question.data)))


class Rig:
    def __init__(self):
        self.gateway = GatewayService(EmbeddedBus(), GatewaySettings())
        self.workers = []
        self.layouts = ImageLayouts(self.gateway, queue_timeout_s=0)

    async def add_worker(self, card=CARD, answers=True, state="ready"):
        self.workers.append(worker := Describer(self.gateway.bus, card, answers))
        await worker.start()
        worker.enter(state)
        await eventually(lambda: self.gateway.roster.get(worker.id))
        return worker

    def ask(self, digest, layouts=None, is_background=False):
        return asyncio.create_task((layouts or self.layouts).get(CARD, digest, CAT, is_background))


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr("stanchion_gateway.dispatch.image_layouts.TICK_S", 0.001)
    await (rig := Rig()).gateway.start()
    yield rig
    for service in (*rig.workers, rig.gateway):
        await service.stop()


async def test_a_file_goes_once_to_one_of_the_workers_that_have_the_assets(rig):
    first, second = await rig.add_worker(), await rig.add_worker()
    other = await rig.add_worker(served_model("other").card)
    digests = [f"{number:x}" for number in range(40)]
    assert await asyncio.gather(*map(rig.ask, digests * 2)) == [layout_of(CAT)] * 80
    assert sorted(first.asked + second.asked) == sorted(digests)
    assert (bool(first.asked), bool(second.asked), other.asked) == (True, True, [])
    another_gateway = ImageLayouts(rig.gateway, queue_timeout_s=0)
    await asyncio.gather(*(rig.ask(digest, another_gateway) for digest in digests))
    assert not set(first.asked) & set(second.asked)


async def test_it_waits_for_the_successor_of_a_worker_that_was_lost(rig):
    lost = await rig.add_worker(answers=False)
    successor = await rig.add_worker(card=None, state="loading")
    leaving, staying = rig.ask("a"), rig.ask("a")
    await eventually(lambda: lost.asked)
    await lost.stop()
    leaving.cancel()
    await eventually(lambda: not rig.gateway.roster.get(lost.id))
    successor.card = CARD
    successor.enter("ready")
    assert await staying == layout_of(CAT)


async def test_bulk_work_leaves_room_for_others(rig):
    worker = await rig.add_worker(answers=False)
    bulk = [rig.ask(f"bulk {number}", is_background=True) for number in range(50)]
    await eventually(lambda: worker.asked)
    worker.answers = True
    assert await rig.ask("a") == layout_of(CAT)
    assert worker.asked[:3] == ["bulk 0", "bulk 1", "a"]
    for each in bulk:
        each.cancel()


@pytest.mark.parametrize(
    ("state", "code"), [("failed", "queue_timeout"), ("stopped", "model_not_found")]
)
async def test_it_gives_up_when_no_worker_will_come(rig, state, code):
    worker = await rig.add_worker(answers=False)
    asking = rig.ask("a")
    await eventually(lambda: worker.asked)
    worker.enter(state)
    with pytest.raises(RequestError) as raised:
        await asking
    assert raised.value.problem.code == code
