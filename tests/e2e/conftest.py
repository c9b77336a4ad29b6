"""Servers with the real model, shared by every test that does not harm them."""

import pytest

from tests.harness.servers import Nats, Redis
from tests.harness.stack import Stack


@pytest.fixture(scope="session")
def embedded_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("embedded")) as stack:
        stack.serve()
        yield stack


@pytest.fixture(scope="session")
def nats_stack(tmp_path_factory):
    with (
        Nats() as nats,
        Redis() as redis,
        Stack(tmp_path_factory.mktemp("nats"), nats, redis) as stack,
    ):
        stack.serve()
        yield stack


def _unharmed(stack):
    engines = stack.engine_pids()
    yield stack
    assert stack.engine_pids() == engines, f"an engine was restarted:\n{stack.log}"
    assert "starting another" not in stack.log


@pytest.fixture
def server(embedded_stack):
    """`stanchion serve` as it comes. The test fails if a process is restarted."""
    yield from _unharmed(embedded_stack)


@pytest.fixture(params=["embedded", "nats"])
def any_server(request):
    """As `server`, and again with the four services over NATS and Redis."""
    yield from _unharmed(request.getfixturevalue(f"{request.param}_stack"))
