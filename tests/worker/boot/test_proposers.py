"""Real draft models on the cpu backend, loaded as the engine process loads them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker.boot import proposers
from stanchion_worker.boot.generator import load_model
from stanchion_worker.boot.proposers import draft_limits, load_proposer, locate_draft
from stanchion_worker.settings import WorkerSettings
from stanchion_worker.speculation.speculator import DraftLimits
from stanchion_worker.speculative_config import SpeculativeConfig
from tests.checkpoints import write_llama
from tests.worker.rig import Rig

PROMPT = list(range(100, 150))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"), with_tokenizer=True, hidden_size=32)


def load(folder, config=None, **fields):
    fields = {"device": "cpu", "threads": 1, "kv_cache_memory": 2**21} | fields
    settings = WorkerSettings(model=str(folder), speculative_config=config, **fields)
    draft = locate_draft(settings)
    adjust = draft.leave_room if draft else lambda options: options
    runner, card, assets = load_model(settings, folder, "boot", adjust=adjust)
    return runner, card, assets, load_proposer(settings, draft, runner, assets)


def rig_of(runner, card, assets, proposer):
    """Only the target's steps take time, so that guessing pays however busy this machine is."""
    rig = Rig(runner=runner, assets=assets, proposer=proposer, clock=lambda: len(steps))
    steps, forward = [], runner.forward
    runner.forward = lambda plan: (steps.append(plan), forward(plan))
    return rig


def answer(rig, prompt_ids, sampling):
    attempt_id = rig.run(prompt_ids, 40, sampling=sampling)
    return rig.tokens(attempt_id), rig.logprobs(attempt_id)


@pytest.mark.parametrize("temperature", [0, 0.01])
def test_a_draft_model_changes_no_bit_and_no_fingerprint(folder, temperature):
    sampling = Sampling(3, temperature, frequency_penalty=0.5, num_top_logprobs=3)
    plain, drafted = load(folder), load(folder, {"model": str(folder)})
    assert plain[1].fingerprint == drafted[1].fingerprint
    assert "int8" in drafted[3]._runner.traits.arithmetic
    rig = rig_of(*drafted)
    assert answer(rig, PROMPT, sampling) == answer(rig_of(*plain), PROMPT, sampling)
    assert rig.num_steps < 30


@pytest.mark.parametrize("is_wider", [False, True])
def test_either_model_may_have_more_logits(folder, tmp_path, is_wider, caplog):
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    other = write_llama(tmp_path, with_tokenizer=True, hidden_size=32, vocab_size=size + 72)
    target, draft = (folder, other) if is_wider else (other, folder)
    last = size - 1 if is_wider else size + 71
    sampling = Sampling(logit_bias={last: 1}, repetition_penalty=1.1, num_top_logprobs=1)
    loaded, prompt_ids = load(target, {"model": str(draft)}), [*PROMPT, last]
    caplog.clear()
    drafted = answer(rig_of(*loaded), prompt_ids, sampling)
    assert not caplog.records
    assert loaded[3]._runner.logits.shape[0] == 1  # it has guessed
    assert drafted == answer(rig_of(*load(target)), prompt_ids, sampling)


@pytest.mark.parametrize("given", [2**24, None])
def test_both_pools_fit_in_the_budget_of_one(folder, given, monkeypatch):
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: 2**28)
    alone = load(folder, kv_cache_memory=given)[0].traits.num_blocks
    runner, _, _, model = load(folder, {"model": str(folder)}, kv_cache_memory=given)
    assert alone - 2 <= runner.traits.num_blocks + model._runner.traits.num_blocks <= alone
    assert model._runner.traits.num_blocks == pytest.approx(alone / 8, abs=1)


def test_a_draft_takes_a_smaller_pool_if_its_share_is_no_longer_free(folder, monkeypatch):
    free, find_backend = 2**28, proposers.find_backend

    def after_the_target(name):
        nonlocal free
        free = 6 * 2**20
        return find_backend(name)

    monkeypatch.setattr(machine, "available_memory_bytes", lambda: free)
    monkeypatch.setattr(proposers, "find_backend", after_the_target)
    traits = load(folder, {"model": str(folder)}, kv_cache_memory=None)[3]._runner.traits
    assert traits.num_blocks == free // traits.block_bytes


def test_the_draft_has_settings_of_its_own(folder):
    config = {"model": str(folder), "quantization": "none", "max_model_len": 64}
    model = load(folder, config, quantization="int16")[3]
    assert model.max_sequence_tokens == 64
    assert model._runner.traits.arithmetic == load(folder)[0].traits.arithmetic


def test_another_tokenizer_is_refused_but_other_control_tokens_are_not(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    path = other / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"][5]["content"] = "<|renamed|>"
    path.unlink()
    path.write_text(json.dumps(tokenizer))
    assert load(folder, {"model": str(other)})[3]

    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match=r"draft model .*other.* is b'b' where .* is b'a'"):
        load(folder, {"model": str(other)})


def test_a_missing_draft_model_is_named(folder, tmp_path):
    with pytest.raises(StartupError, match=r"The draft model .*absent cannot be used"):
        load(folder, {"model": str(tmp_path / "absent")})


@pytest.mark.parametrize(("key", "value"), [("max_model_len", 10**6), ("quantization", "awq")])
def test_a_refused_setting_is_named_by_its_key_and_not_by_the_targets_flag(folder, key, value):
    with pytest.raises(StartupError, match=f'--speculative-config\'s "{key}".* {value} '):
        load(folder, {"model": str(folder), key: value})


def test_a_backend_that_takes_no_drafts_is_refused(folder, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "plugin_package")
    with pytest.raises(StartupError, match="strict backend cannot verify"):
        load(folder, {"model": str(folder)}, backend="strict")


def test_no_speculation_wins(folder):
    assert load(folder, {"model": "/absent"}, speculation=False)[3] is None


@pytest.mark.parametrize(
    ("given", "changes"),
    [
        ({"num_speculative_tokens": 3}, {"max_tokens": 3}),
        ({"prompt_lookup_max": 2}, {"min_match": 2, "max_match": 2}),
        ({"prompt_lookup_min": 20}, {"min_match": 20, "max_match": 20}),
        ({"prompt_lookup_min": 1, "prompt_lookup_max": 4}, {"min_match": 1, "max_match": 4}),
    ],
)
def test_prompt_lookup_follows_its_keys(given, changes):
    limits = draft_limits(SpeculativeConfig.read({"method": "ngram"} | given))
    assert limits == replace(DraftLimits(), **changes)
    rig = Rig(draft_limits=limits)
    attempt_id = rig.run([30] * 40, 40, sampling=Sampling(logit_bias={30: 100}))
    assert max(len(each.token_ids) for each in rig.outputs[attempt_id]) == limits.max_tokens + 1
