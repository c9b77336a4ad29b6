import pytest

from stanchion_gateway.storage.folder import FolderStorage
from stanchion_gateway.storage.jetstream import JetStreamStorage
from stanchion_shared.bus.nats import NatsBus
from tests.gateway.serving import serve
from tests.harness.servers import Nats, eventually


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


@pytest.fixture
def storing(tmp_path):
    with serve(tmp_path) as gateway:
        yield gateway


@pytest.fixture(params=["folder", "jetstream"])
async def storage(request, tmp_path):
    if request.param == "folder":
        storage = FolderStorage(tmp_path / "data")
        yield storage
        await storage.close()
        return
    with Nats("--jetstream", "--store_dir", tmp_path) as nats:
        bus = NatsBus(nats.url)
        await eventually(lambda: bus.is_connected)
        yield JetStreamStorage(bus)
        await bus.close()
