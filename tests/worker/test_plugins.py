"""A backend from another package is found by its entry point, and gets the steps it asks for."""

from pathlib import Path

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.boot.generator import load_model
from stanchion_worker.settings import WorkerSettings
from tests.checkpoints import write_llama
from tests.worker.rig import Rig

PREFIX = [100 + index % 7 for index in range(100)]  # repetitive, which invites drafts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), with_tokenizer=True, hidden_size=32)


@pytest.fixture
def load(folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugin_package")
    common = {"model": str(folder), "device": "cpu", "threads": 1, "kv_cache_memory": 2**21}
    return lambda **fields: load_model(WorkerSettings(**common, **fields), folder, "boot")


def test_a_plugin_gives_the_same_answers_under_its_own_rules(load, caplog):
    answers, hits = {}, {}
    for backend in ("portable", "strict"):
        runner, card, assets = load(backend=backend, block_size=16)
        rig, attempt_ids = Rig(runner=runner, assets=assets, step_tokens=48), []
        for number in range(4):
            prompt_ids = PREFIX + [200 + number] * (1 + 20 * number)
            attempt_ids.append(rig.add(prompt_ids, 12, sampling=Sampling(temperature=0)))
            for _ in range(4):
                rig.step()
        rig.finish()
        assert not rig.failures
        answers[backend] = [rig.tokens(each) for each in attempt_ids]
        hits[backend] = [rig.cached(each) for each in attempt_ids]
    assert (card.backend, card.block_size) == ("strict", 64)
    assert "--block-size 16 is ignored" in caplog.text
    assert answers["strict"] == answers["portable"]
    assert hits == {"portable": [0, 100, 100, 100], "strict": [0, 96, 96, 96]}


def test_steps_too_small_for_the_alignment_are_refused(load):
    with pytest.raises(StartupError, match="at least 32, got 31"):
        load(backend="strict", max_num_batched_tokens=31)
