"""One contract, for both buses."""

import asyncio
import random

import msgspec
import pytest

from stanchion_shared.bus import EmbeddedBus
from stanchion_shared.bus.nats import NatsBus
from stanchion_shared.bus.parts import Joiner, split
from stanchion_shared.errors import StartupError
from stanchion_shared.wire.messages import CompiledGrammar, Quarantine, SendSnapshot
from tests.harness.servers import eventually


@pytest.fixture(params=["embedded", "nats"])
async def bus(request):
    is_embedded = request.param == "embedded"
    bus = EmbeddedBus() if is_embedded else NatsBus(request.getfixturevalue("nats").url)
    await eventually(lambda: bus.is_connected)
    yield bus
    await bus.close()


def collect(bus, subject):
    received = []
    bus.subscribe(subject, lambda envelope: received.append(envelope.message))
    return received


async def test_every_subscriber_gets_every_message_in_order(bus):
    first, second, other = collect(bus, "a"), collect(bus, "a"), collect(bus, "b")
    sent = [Quarantine(str(number)) for number in range(500)]
    for message in sent:
        bus.publish("a", message)
    await eventually(lambda: len(first) == len(second) == 500)
    assert (first, second, other) == (sent, sent, [])


@pytest.mark.parametrize("size", [*range(2**20 - 1090, 2**20 - 1050, 8), 2**20, 30 * 2**20])
async def test_a_message_of_any_size_arrives_whole(bus, size):
    received, blob = collect(bus, "a"), random.Random(size).randbytes(size)
    bus.publish("a", CompiledGrammar(blob))
    bus.publish("a", SendSnapshot())
    await eventually(lambda: len(received) == 2)
    assert received == [CompiledGrammar(blob), SendSnapshot()]


async def test_each_question_gets_its_own_answer(bus):
    bus.subscribe("a", lambda question: bus.answer(question, question.message))
    questions = [Quarantine(str(number)) for number in range(10)]
    assert await asyncio.gather(*(bus.ask("a", question) for question in questions)) == questions


async def test_nothing_arrives_after_unsubscribing(bus):
    gone = []
    unsubscribe, kept = bus.subscribe("a", gone.append), collect(bus, "a")
    bus.publish("a", SendSnapshot())
    unsubscribe()
    await eventually(lambda: kept)
    assert not gone


async def test_a_handler_that_raises_loses_only_that_message(bus):
    seen = []
    bus.subscribe("a", lambda envelope: seen.append(1 // int(envelope.message.digest)))
    bus.publish("a", Quarantine("0"))
    bus.publish("a", Quarantine("1"))
    await eventually(lambda: seen == [1])


async def test_a_newer_versions_fields_and_messages_are_ignored(bus):
    received = collect(bus, "a")
    bus._send("a", b"\xc1 no message at all")
    bus._send("a", msgspec.msgpack.encode({"message": {"type": "FromTheFuture"}}))
    bus._send(
        "a", msgspec.msgpack.encode({"message": {"type": "SendSnapshot", "new": 1}, "newer": 2})
    )
    await eventually(lambda: received)
    assert received == [SendSnapshot()]


async def test_the_nats_bus_outlasts_a_restart_of_the_server(nats):
    bus = NatsBus(nats.url)
    received = collect(bus, "a")
    await eventually(lambda: bus.is_connected)
    nats.stop()
    await eventually(lambda: not bus.is_connected)
    nats.start()
    await eventually(lambda: bus.publish("a", SendSnapshot()) or received)
    await bus.close()


@pytest.mark.parametrize("url", ["localhost:4222", "http://u:secret@host", "nats://host:port"])
async def test_a_malformed_address_is_refused_without_repeating_it(url):
    with pytest.raises(StartupError, match="must look like") as caught:
        NatsBus(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("lost", range(4))
def test_a_payload_that_lacks_a_part_is_dropped_and_disturbs_no_other(lost):
    broken, whole = list(split(b"a" * 300, 100)), list(split(b"b" * 300, 100))
    broken[lost] = b""
    joiner = Joiner()
    results = [joiner.add(part) for pair in zip(broken, whole, strict=True) for part in pair]
    assert [result for result in results if result] == [b"b" * 300]
