"""The later windows of a recording belong to a request that has already been admitted."""

import pytest

from stanchion_gateway.dispatch.service import GatewayService
from stanchion_gateway.settings import GatewaySettings
from stanchion_shared.bus.embedded import EmbeddedBus
from stanchion_shared.errors import RequestError
from stanchion_shared.service.base import Service
from stanchion_shared.wire.messages import Heartbeat, Placed, Queued, Submit
from stanchion_shared.wire.sequences import SequenceSpec
from tests.gateway.fake_fleet import MODEL, served_model
from tests.harness.servers import eventually

CARD = served_model().card


class FullWorker(Service):
    role = "worker"

    def heartbeat(self):
        return Heartbeat(self.id, self.role, self.state, model=MODEL, card=CARD)

    def receive(self, envelope):
        pass


class Scheduler(Service):
    """Places the first request, and leaves the others in its queue."""

    role = "scheduler"

    def __init__(self, bus, worker):
        super().__init__(bus)
        self.worker, self.submits = worker, []

    def receive(self, envelope):
        if isinstance(submit := envelope.message, Submit):
            ids = [attempt.id for attempt in submit.attempts]
            placed = Placed(attempts=ids, worker=self.worker.id, boot_id=CARD.boot_id)
            self.send(submit.attempts[0].gateway, Queued(ids) if self.submits else placed)
            self.submits.append(submit)


async def test_a_sequel_passes_the_queues_bounds_and_follows_its_media():
    gateway = GatewayService(bus := EmbeddedBus(), GatewaySettings(queue_timeout=0.01))
    scheduler = Scheduler(bus, worker := FullWorker(bus))
    for service in gateway, worker, scheduler:
        await service.start()
        service.enter("ready")
    await eventually(lambda: not gateway.missing())

    async def generate(digest, follows=None):
        specs, media = [SequenceSpec([1], 1)], {digest: b""}
        return await gateway.generate(CARD, specs, "id", "", False, media=media, follows=follows)

    try:
        (first := await generate("a")).close()
        sequels = [await generate("a", first), await generate("b", first)]
        stranger = await generate("a")
        with pytest.raises(RequestError, match="No worker took the request"):
            await stranger.read()
        assert all(sequel._request.sequences for sequel in sequels)
        sent = [(s.is_admitted, s.attempts[0].preferred_worker) for s in scheduler.submits[:4]]
        assert sent == [(False, None), (True, worker.id), (True, None), (False, None)]
    finally:
        for service in gateway, worker, scheduler:
            await service.stop()
