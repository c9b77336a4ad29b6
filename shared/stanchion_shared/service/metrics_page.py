"""One page of Prometheus metrics from several services, in this process or across the bus."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from stanchion_shared.bus import Envelope
from stanchion_shared.service.base import Service
from stanchion_shared.wire import subjects
from stanchion_shared.wire.messages import FetchMetrics, MetricsPage, Role

RenderMetrics = Callable[[], Awaitable[bytes]]

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_GATHERED_ROLES: tuple[Role, ...] = ("scheduler", "worker", "grammar")
_GATHER_S = 1.0


class _Merged:
    """The format allows a name only once, so samples of one name are brought together."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families: dict[str, Metric] = {}
        for family in families:
            # Start times would double the series of every counter, and nothing reads them.
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
            if (merged := self._families.setdefault(family.name, family)) is not family:
                merged.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def render_local(services: Sequence[Service]) -> bytes:
    return _render(services)


def _render(services: Sequence[Service]) -> bytes:
    return generate_latest(_Merged(f for service in services for f in service.registry.collect()))


async def render_gathered(gateway: Service) -> bytes:
    """The gateway's own, and those of every service behind it that answers in time."""
    answers = {
        peer.sender: gateway.bus.ask(subjects.metrics(peer.sender), FetchMetrics())
        for role in _GATHERED_ROLES
        for peer in gateway.roster.members(role)
    }
    families = list(gateway.registry.collect())
    try:
        if answers:
            await asyncio.wait(answers.values(), timeout=_GATHER_S)
        for service_id, answer in answers.items():
            if answer.done() and isinstance(page := answer.result(), MetricsPage):
                families += _labelled(page.text, service_id)
    finally:
        for answer in answers.values():
            answer.cancel()
    return generate_latest(_Merged(families))


def offer_metrics(service: Service) -> None:
    """Answers `render_gathered` for as long as the bus is open."""

    def answer(question: Envelope) -> None:
        service.bus.answer(question, MetricsPage(_render([service]).decode()))

    service.bus.subscribe(subjects.metrics(service.id), answer)


def _labelled(page: str, service_id: str) -> Iterator[Metric]:
    for family in text_string_to_metric_families(page):
        for sample in family.samples:
            sample.labels["service_id"] = service_id  # or two replicas' samples would collide
        yield family
