import pytest

from tests.gateway.serving import serve


@pytest.fixture(scope="session")
def shared_gateway():
    with serve() as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.fleet.reset()
    return shared_gateway


@pytest.fixture
def fleet(gateway):
    return gateway.fleet
