"""Who is let into a group that spans hosts."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.ranks.assembly import await_ranks
from stanchion_worker.ranks.link import LOOPBACK, Hello, Link, Loaded, send
from tests.harness.servers import free_port, is_listening, wait_until

TERMS = {"--dtype": "auto", "weights": "ours"}


def test_only_ranks_that_agree_are_admitted_and_strangers_do_no_harm():
    port, callers = free_port(), []

    def call(hello):
        callers.append(link := Link(socket.create_connection((LOOPBACK, port), timeout=30)))
        send(hello, link)
        return link

    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(await_ranks, LOOPBACK, port, range(2, 4), TERMS)
        wait_until(lambda: is_listening(port), "the port")
        with socket.create_connection((LOOPBACK, port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        refusals = [
            call(hello).receive()
            for hello in (Hello(2, TERMS | {"weights": "other"}), Hello(1, TERMS))
        ]
        replaced, restarted, _ = (call(Hello(rank, TERMS)) for rank in (2, 2, 3))
        links = waiting.result(30)

    assert "weights 'other' where the first host has 'ours'" in refusals[0].reason
    assert "no such rank" in refusals[1].reason
    assert replaced.receive() is None
    send(Loaded("avx2"), restarted)
    assert links[2].receive() == Loaded("avx2")
    assert not is_listening(port)
    for link in (*callers, *links.values()):
        link.close()


def test_a_name_that_only_this_host_can_reach_is_warned_of(caplog):
    await_ranks("localhost", free_port(), range(0), TERMS)
    assert "which no other host can reach" in caplog.text


def test_a_port_in_use_is_named():
    with (
        socket.create_server((LOOPBACK, 0)) as other,
        pytest.raises(StartupError, match="--master-port"),
    ):
        await_ranks(*other.getsockname(), range(1, 2), TERMS)
