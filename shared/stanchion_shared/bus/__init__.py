"""Typed messages between services, over NATS or within one process."""

from stanchion_shared.bus.base import Bus, Envelope, Handler
from stanchion_shared.bus.embedded import EmbeddedBus

__all__ = ["Bus", "EmbeddedBus", "Envelope", "Handler"]
