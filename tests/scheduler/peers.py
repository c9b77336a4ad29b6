"""Stand-ins for the services that talk to a scheduler."""

from stanchion_shared.service.base import Service
from stanchion_shared.wire.messages import (
    Assign,
    Failed,
    Heartbeat,
    Load,
    LoadReport,
    Placed,
    SendSnapshot,
)
from tests.harness import builders


class FakeWorker(Service):
    role = "worker"

    def __init__(self, bus, finishes_at_once=False, **card_fields):
        super().__init__(bus)
        self.card = builders.card(boot_id=self.id, **card_fields)
        self.state = "ready"
        self.finishes_at_once = finishes_at_once
        self.received, self.serials = [], {}
        self.num_snapshots_asked = 0
        self.adapters = frozenset()

    def heartbeat(self):
        return Heartbeat(self.id, self.role, self.state, self.card.model, self.card)

    def receive(self, envelope):
        match message := envelope.message:
            case Assign():
                self.received.append(message.attempt)
                self.serials[message.scheduler] = message.serial
                if self.finishes_at_once:
                    self.finish_all()
            case SendSnapshot():
                self.num_snapshots_asked += 1

    def finish_all(self):
        report = LoadReport(self.id, self.id, Load(), self.serials, self.adapters)
        self.send_to_all("scheduler", report)


class FakeGateway(Service):
    role = "gateway"

    def __init__(self, bus):
        super().__init__(bus)
        self.placed, self.failed = {}, {}

    def receive(self, envelope):
        match message := envelope.message:
            case Placed():
                self.placed.update(dict.fromkeys(message.attempts, message.worker))
            case Failed():
                self.failed.update(dict.fromkeys(message.attempts, message.problem))
