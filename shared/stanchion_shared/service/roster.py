"""Who is alive, as one observer sees it."""

import hashlib
from collections.abc import Callable

from stanchion_shared.wire.messages import Heartbeat, Role

TICK_S = 0.5
LEASE_S = 3.0


class ObserverClock:
    """Counts only the time in which its owner could have heard from others.

    It stands still while the bus is down or the process is frozen, so that neither makes every
    peer look dead at once.
    """

    def __init__(self, wall_clock: Callable[[], float]) -> None:
        self._wall_clock = wall_clock
        self._last_tick = wall_clock()
        self._now = 0.0

    def __call__(self) -> float:
        return self._now

    def tick(self, is_connected: bool) -> None:
        previous, self._last_tick = self._last_tick, self._wall_clock()
        if is_connected:
            self._now += min(self._last_tick - previous, 2 * TICK_S)


class Roster:
    """The latest heartbeat of every service whose lease has not run out."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._heartbeats: dict[str, Heartbeat] = {}
        self._heard_at: dict[str, float] = {}

    def get(self, service_id: str) -> Heartbeat | None:
        return self._heartbeats.get(service_id)

    def heard_at(self, service_id: str) -> float | None:
        return self._heard_at.get(service_id)

    def members(self, role: Role) -> list[Heartbeat]:
        return [beat for beat in self._heartbeats.values() if beat.role == role]

    def pick(self, role: Role, key: str) -> str | None:
        """The ready replica that answers for `key`. Every observer picks the same one."""
        ready = [beat.sender for beat in self.members(role) if beat.state == "ready"]
        return max(
            ready, key=lambda id_: hashlib.sha256((id_ + key).encode()).digest(), default=None
        )

    def hear(self, heartbeat: Heartbeat) -> Heartbeat | None:
        """Returns the sender's previous heartbeat."""
        previous = self._heartbeats.get(heartbeat.sender)
        if heartbeat.state == "stopped":
            self._heartbeats.pop(heartbeat.sender, None)
            self._heard_at.pop(heartbeat.sender, None)
        else:
            self._heartbeats[heartbeat.sender] = heartbeat
            self._heard_at[heartbeat.sender] = self._clock()
        return previous

    def expire(self) -> list[Heartbeat]:
        """Removes and returns those that have been silent for a whole lease."""
        deadline = self._clock() - LEASE_S
        silent = [id_ for id_, heard_at in self._heard_at.items() if heard_at < deadline]
        for service_id in silent:
            del self._heard_at[service_id]
        return [self._heartbeats.pop(service_id) for service_id in silent]
