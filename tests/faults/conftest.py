import pytest

from tests.harness.fleet import open_fleet


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    """On the fake backend. A test starts by saying, with `ensure`, how many of each it needs."""
    log_lengths = {process: len(process.log) for process in shared_fleet.processes}
    yield shared_fleet
    log = "".join(p.log[log_lengths.get(p, 0) :] for p in shared_fleet.processes)
    print(log)
    assert "Could not handle" not in log
    assert "A task of the" not in log
