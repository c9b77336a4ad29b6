from stanchion_shared.service.roster import LEASE_S, ObserverClock, Roster
from stanchion_shared.wire.messages import Heartbeat
from tests.harness.builders import Clock


def test_a_lease_runs_only_while_its_observer_could_listen():
    wall = Clock()
    clock = ObserverClock(wall)
    roster = Roster(clock)
    roster.hear(Heartbeat("w", "worker", "ready"))

    def pass_time(seconds, times=1, is_connected=True):
        for _ in range(times):
            wall.now += seconds
            clock.tick(is_connected)

    pass_time(0.5, times=100, is_connected=False)
    pass_time(7200)  # the observer itself was frozen
    assert roster.expire() == []
    pass_time(0.5, times=int(LEASE_S * 2))
    assert [beat.sender for beat in roster.expire()] == ["w"]


def test_a_key_moves_only_when_its_replica_goes():
    roster = Roster(Clock())
    for name in "abc":
        roster.hear(Heartbeat(name, "grammar", "ready"))
    before = {key: roster.pick("grammar", key) for key in map(str, range(60))}
    roster.hear(Heartbeat("c", "grammar", "draining"))
    assert set(before.values()) == set("abc")
    for key, replica in before.items():
        assert roster.pick("grammar", key) in ({"a", "b"} if replica == "c" else {replica})
