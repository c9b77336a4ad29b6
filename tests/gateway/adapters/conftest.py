import pytest

from tests.gateway.adapters.adapted_fleet import adapted_fleet


@pytest.fixture
async def fleet(tmp_path):
    async with adapted_fleet(tmp_path) as fleet:
        yield fleet


@pytest.fixture
def gateway(fleet):
    return fleet.gateways[0]
