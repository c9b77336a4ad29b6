"""Stages under the real engine: micro-batches, preemption and hits, in a starved pool."""

import random
from dataclasses import replace

import pytest

from stanchion_shared.errors import StartupError
from stanchion_shared.process import machine
from stanchion_shared.wire.sequences import Sampling
from stanchion_worker import micro_batches, model_runner
from stanchion_worker.models.loading import read_spec
from stanchion_worker.runner import RunnerOptions
from tests.harness import builders
from tests.worker.backends.stepping import load
from tests.worker.ranks.threaded_group import ThreadedGroup
from tests.worker.rig import Rig

ALPHABET = [20, 21, 22]  # so that answers repeat, and drafts are taken
OPTIONS = {"step_tokens": 48, "assets": builders.assets(64, 515)}


def answer(rig, attempt_id):
    return list(zip(rig.tokens(attempt_id), rig.logprobs(attempt_id), strict=True))


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_answers_equal_a_lone_ranks_bit_for_bit(folder_of, monkeypatch, name):
    counts, rng = [], random.Random(0)

    def cut(*given):
        counts.append(len(parts := micro_batches.cut(*given)))
        return parts

    monkeypatch.setattr(micro_batches, "_MIN_TOKENS", 4)
    monkeypatch.setattr(model_runner, "cut", cut)
    stem, bias = rng.choices(ALPHABET, k=120), dict.fromkeys(ALPHABET, 30)
    asked = [
        (
            stem[: rng.choice([0, 33, 70, 120])] + rng.choices(ALPHABET, k=5 * seed + 1),
            Sampling(seed, logit_bias=bias, num_top_logprobs=2),
        )
        for seed in range(10)
    ]
    lone = load("cpu", folder_of(name), kv_cache_bytes=2**23, max_step_tokens=48)
    plain = Rig(runner=lone, caches=False, speculates=False, **OPTIONS)
    expected = [answer(plain, plain.run(ids, 12, sampling=sampling)) for ids, sampling in asked]

    group = ThreadedGroup("cpu", folder_of(name), 2, num_stages=2, max_step_tokens=48)
    while Rig(runner=group, **OPTIONS).card.pool_limit > 330:
        group.traits = replace(group.traits, num_blocks=group.traits.num_blocks * 7 // 8)
    rig = Rig(runner=group, **OPTIONS)
    rig.set_speed(10_000)
    attempts = [rig.add(ids, 12, sampling=sampling) for ids, sampling in asked]
    while rig.step() or rig.report.num_held:
        if rig.batcher.running and rng.random() < 0.04:
            rig.engine._occupancy.preempt(rng.choice(list(rig.batcher.running)))
    assert [answer(rig, each) for each in attempts] == expected
    assert max(counts) > 1
    assert rig.report.num_preemptions


def test_the_weights_of_all_a_hosts_stages_must_fit_its_memory(folder_of, monkeypatch):
    whole = read_spec(RunnerOptions(folder=folder_of("llama"))).weight_bytes(4)
    monkeypatch.setattr(machine, "available_memory_bytes", lambda: whole * 9 // 10)
    options = {"num_stages": 2, "gpu_memory_utilization": 1, "kv_cache_bytes": 2**16}
    ThreadedGroup("portable", folder_of("llama"), 2, num_local_ranks=1, **options)
    with pytest.raises(StartupError, match="the weights need"):
        ThreadedGroup("portable", folder_of("llama"), 2, num_local_ranks=2, **options)
