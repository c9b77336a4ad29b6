import pytest

from tests.harness.servers import Nats, Redis


@pytest.fixture(scope="module")
def nats():
    with Nats() as server:
        yield server


@pytest.fixture(scope="module")
def redis():
    with Redis() as server:
        yield server
