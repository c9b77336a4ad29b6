"""A group's hosts can be described by torchrun's variables."""

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.ranks.group import GroupRunner
from stanchion_worker.settings import WorkerSettings

SCRIPTED = {"NNODES": "2", "NODE_RANK": "1", "MASTER_ADDR": "127.0.0.2", "MASTER_PORT": "1234"}
ALONE = (1, 0, "", 29500)


@pytest.fixture
def read(monkeypatch):
    def read(variables, tensor_parallel_size=4, **flags):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return WorkerSettings(model="m", tensor_parallel_size=tensor_parallel_size, **flags)

    return read


def place(settings):
    return settings.nnodes, settings.node_rank, settings.master_addr, settings.master_port


@pytest.mark.parametrize("prefix", ["", "PET_"])
def test_the_variables_stand_in_for_the_flags(read, prefix):
    variables = {prefix + name: value for name, value in SCRIPTED.items()}
    assert place(read(variables)) == (2, 1, "127.0.0.2", 1234)


def test_stages_alone_make_a_group_too(read):
    settings = read(SCRIPTED, tensor_parallel_size=1, pipeline_parallel_size=2)
    assert (place(settings), settings.local_ranks) == ((2, 1, "127.0.0.2", 1234), range(1, 2))


def test_flags_and_our_own_variables_win(read):
    settings = read(SCRIPTED | {"STANCHION_MASTER_PORT": "99"}, node_rank="0")
    assert place(settings) == (2, 0, "127.0.0.2", 99)


@pytest.mark.parametrize("flags", [{"tensor_parallel_size": 1}, {"nnodes": "1"}])
def test_a_worker_on_one_host_ignores_the_job_around_it(read, flags):
    assert place(read(SCRIPTED | {"MASTER_PORT": "tcp://127.0.0.2:80"}, **flags)) == ALONE


def test_a_rank_inherits_the_port_as_its_parent_worked_it_out(read):
    settings = read(SCRIPTED | {"TORCHELASTIC_RUN_ID": "none"})
    inherited = WorkerSettings.model_validate_json(settings.for_child())
    assert place(inherited) == place(settings) == (2, 1, "127.0.0.2", 1235)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"PET_NNODES": "1:4"}, "PET_NNODES must be a whole number, got '1:4'.* --nnodes"),
        ({"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "8"}, "--nproc-per-node 1"),
    ],
)
def test_a_job_that_cannot_be_a_group_is_refused(read, variables, complaint):
    with pytest.raises(StartupError, match=complaint):
        read(SCRIPTED | variables)


def test_an_engine_is_refused_on_any_host_but_the_first(read, tmp_path):
    with pytest.raises(StartupError, match="only host 0 takes requests"):
        GroupRunner(read(SCRIPTED), tmp_path, load_shard=pytest.fail, report_failure=pytest.fail)
