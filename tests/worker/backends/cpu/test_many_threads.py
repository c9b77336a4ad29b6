"""Each kind of layer at a real model's widths: enough tasks for a large host, and the same bits.

Attention's loops are tested beside its other properties.
"""

import os
import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from stanchion_shared.wire.sequences import Sampling
from stanchion_worker import _kernels
from stanchion_worker.operations import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    FeedForward,
    Projection,
    Router,
    StateSpace,
)
from stanchion_worker.plan import Chunk, Draw, StateWrite, StepPlan
from stanchion_worker.weights.w8a8 import W8A8
from stanchion_worker.weights.weight import Floats
from tests.worker.backends.cpu.sequences import geometry_of, native, prepare
from tests.worker.backends.stepping import load, logits_of, random_tokens
from tests.worker.weights.random_codes import FORMATS, random_quantised

NUM_THREADS = 64
SOURCE = Path(__file__).parents[4] / "services/worker/csrc"
NUM_ROWS = 7
FASTEST = _kernels.instruction_sets()[0]


def heads(count):
    return {"rates": -torch.rand(count), "step_bias": torch.randn(count)}


def stateful(kind, spec, width):
    return geometry_of(states=(spec.state_size,)), lambda ops: getattr(ops, kind)(0, spec), [width]


def convolution(channels, taps, width):
    spec = Convolution(weight=torch.randn(channels, taps), activation="silu")
    return stateful("convolution", spec, width)


def delta_rule(num_key_heads, num_heads):
    spec = DeltaRule(num_key_heads=num_key_heads, key_size=128, value_size=128, **heads(num_heads))
    return stateful("delta_rule", spec, 256 * num_key_heads + 130 * num_heads)


def state_space(num_heads):
    sizes = {"num_groups": 1, "key_size": 128, "value_size": 64}
    spec = StateSpace(skips=torch.randn(num_heads), **sizes, **heads(num_heads))
    return stateful("state_space", spec, 256 + 65 * num_heads)


def stateless(build, *widths):
    return geometry_of(), build, widths


# Each with the least tasks of its own loops. 1 is for what one thread does in a few microseconds.
LAYERS = {
    "Qwen3.5-2B's convolution": (lambda: convolution(6144, 4, 6176), [64]),
    "LFM2's convolution": (lambda: convolution(2048, 3, 2048), [64]),
    "Qwen3.5-2B's delta rule": (lambda: delta_rule(16, 16), [64]),
    "Granite 4 Tiny's state space": (lambda: state_space(48), [64]),
    "Gemma 2's cap on logits": (lambda: stateless(lambda ops: ops.soft_cap(3), 256_000), [64]),
    "Granite's scale on logits": (lambda: stateless(lambda ops: ops.scale(0.3), 100_352), [64]),
    "Gemma 3 27B's activation": (
        lambda: stateless(lambda ops: ops.activation("gelu_tanh", is_gated=True), 2 * 21_504),
        [42],
    ),
    "Llama 70B's norm": (
        lambda: stateless(lambda ops: ops.rms_norm(torch.linspace(1, 2, 8192), 1e-5), 8192),
        [1],
    ),
    "Llama 70B's residual": (lambda: stateless(lambda ops: ops.add, 8192, 8192), [1]),
}


def run_steps(backend, geometry, build, inputs):
    """A prompt, one token, and a few. Returns all results, and the one token's loops."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("tests.worker.backends.cpu.sequences.NUM_BLOCKS", 8)
        run = prepare(backend, build, inputs)
    results, loops = [], []
    for step, tokens in enumerate([range(4), range(4, 5), range(5, NUM_ROWS)]):
        old, new = ([each] if geometry.states else None for each in (step, step + 1))
        writes = (StateWrite(tokens.stop, new),) if new else ()
        chunk = Chunk(tokens.start, len(tokens), [], (), old if step else None, writes)
        backend._processor.record_loops()
        results.append(run(StepPlan(list(tokens), [chunk], [], [])))
        loops.append([count for _, count in backend._processor.take_loops()])
    return torch.cat(results), loops[1][len(inputs) :]  # after those that look the inputs up


def loops_with_equal_bits(instruction_set, geometry, build, widths):
    """The numbers of tasks in a one-token step."""
    inputs = [torch.randn(NUM_ROWS, width) for width in widths]
    (expected, _), (actual, loops), (on_most, _) = (
        run_steps(native(geometry, instruction_set, count), geometry, build, inputs)
        for count in (1, NUM_THREADS, 192)
    )
    assert expected.isfinite().all()
    assert torch.equal(actual, expected)
    assert torch.equal(on_most, expected)
    return loops


def assert_at_least(loops, least):
    assert all(count >= floor for count, floor in zip(loops, least, strict=True)), loops


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_enough_tasks_and_the_same_bits(instruction_set, name):
    make, least = LAYERS[name]
    assert_at_least(loops_with_equal_bits(instruction_set, *make()), least)


def projection(kind, num_outputs, num_inputs=64):
    """The inputs are few, since the tasks divide the outputs."""
    if kind in FORMATS:
        weight = random_quantised(kind, num_outputs, num_inputs)
    elif kind == "W8A8":
        codes = torch.randint(-127, 128, (num_outputs, num_inputs), dtype=torch.int8)
        weight = W8A8(codes, torch.rand(num_outputs))
    else:
        weight = Floats(torch.randn(num_outputs, num_inputs).div(8).to(getattr(torch, kind)))
    return Projection(weight, torch.randn(num_outputs))


BFLOAT16 = replace(geometry_of(), weight_dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32", "W8A8", "Q4_K"])
@pytest.mark.parametrize("num_outputs", [2048, 4096])
def test_a_product_has_enough_tasks_and_the_same_bits(instruction_set, kind, num_outputs):
    part, widths = projection(kind, num_outputs), [64, num_outputs]
    loops = loops_with_equal_bits(instruction_set, BFLOAT16, lambda ops: ops.linear(part), widths)
    assert_at_least(loops, [1, NUM_THREADS])  # one thread packs the one row


@pytest.mark.parametrize("kind", ["bfloat16", "float32", "W8A8", *FORMATS])
def test_strips_give_the_bits_of_panels(kind):
    """Over several blocks of inputs, with a last panel that is not full. AVX-512's are widest."""
    part = projection(kind, 230, 608)
    loops_with_equal_bits(FASTEST, BFLOAT16, lambda ops: ops.linear(part), [608, 230])


def test_a_gated_product_has_enough_tasks_and_the_same_bits(instruction_set):
    gate, up = (projection("bfloat16", 3072) for _ in range(2))  # Qwen3-0.6B's
    loops = loops_with_equal_bits(instruction_set, BFLOAT16, lambda ops: ops.swiglu(gate, up), [64])
    assert_at_least(loops, [1, NUM_THREADS])


def test_experts_have_enough_tasks_and_the_same_bits():
    """Qwen3-30B-A3B's, but for the number of those that are not chosen."""
    shapes = (768, 2048), (768, 2048), (2048, 768)
    expert = FeedForward(*(projection("bfloat16", *shape) for shape in shapes))
    router = Router(weight=torch.randn(9, 2048) / 40, num_chosen=8)
    loops = loops_with_equal_bits(
        FASTEST, BFLOAT16, lambda ops: ops.experts(router, [expert] * 9), [2048]
    )
    routing, spreading, ups, downs, summing = [1, 1, 1], [16], [8, 64], [8, 64], [16]
    assert_at_least(loops, routing + spreading + ups + downs + summing)


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "context"), [(8, 8, 2048), (32, 8, 257), (48, 8, 600), (64, 8, 9)]
)
def test_attention_divides_by_span_and_by_query_head(num_heads, num_kv_heads, context):
    spec = AttentionSpec(
        num_heads=num_heads, num_kv_heads=num_kv_heads, head_size=16, rope_frequencies=()
    )
    geometry = replace(geometry_of(layers=(spec,)), context_length=2048)
    qkv, sinks = torch.randn(8, (num_heads + 2 * num_kv_heads) * 16), torch.randn(num_heads)
    table, results = list(range(128)), []
    for num_threads in (1, NUM_THREADS):
        backend = native(geometry, FASTEST, num_threads)
        run = prepare(backend, lambda ops: ops.attention(0, sinks), [qkv])
        run(StepPlan(list(range(8)), [Chunk(0, 8, table)], [], []))
        backend._processor.record_loops()
        results.append(run(StepPlan([0], [Chunk(context - 1, 1, table)], [], [])))
    loops = [count for file, count in backend._processor.take_loops() if "attention" in file]
    assert_at_least(loops, [NUM_THREADS] * (1 + (context > 256)))  # a second merges the spans
    assert torch.equal(*results)


def test_a_model_gives_the_same_bits(tiny, instruction_set, small_pools):
    """In a prompt, and then a token at a time in its second span."""
    tokens = random_tokens(270)
    expected = logits_of(load("cpu", tiny), tokens)
    runner = load("cpu", tiny, num_threads=NUM_THREADS)
    assert torch.equal(logits_of(runner, tokens[:265]), expected[:265])
    assert torch.equal(logits_of(runner, tokens, start=265, chunk_size=1), expected[265:])


def random_draw(rng, row, vocab_size):
    sampling = Sampling(
        seed=rng.randrange(1000),
        temperature=rng.choice([0, 0.7, 1, 1.5]),
        top_k=rng.choice([0, 0, 40]),
        top_p=rng.choice([1, 0.9]),
        min_p=rng.choice([0, 0, 0.05]),
        repetition_penalty=rng.choice([1, 1.3]),
        logit_bias={rng.randrange(vocab_size): 5},
        num_top_logprobs=rng.choice([None, 5]),
    )
    words = np.random.default_rng(row).integers(2**31, size=-(-vocab_size // 32), dtype=np.int32)
    return Draw(
        row,
        sampling,
        mask=rng.choice([None, None, words, words, 0 * words]),
        prompt_ids=set(rng.sample(range(vocab_size), 50)),
        given_token_id=rng.choice([None] * 5 + [vocab_size - 1]),
    )


@pytest.mark.parametrize("vocab_size", [151_936, 262_145])
def test_a_draw_has_enough_tasks_and_the_same_outcome(instruction_set, vocab_size):
    rng, logits = random.Random(0), 4 * torch.randn(5, vocab_size)
    logits[4, -1] = torch.inf
    alone, many = (native(geometry_of(), instruction_set, count) for count in (1, NUM_THREADS))
    for num_draws in (1, 1, 1, 1, 3, 16, 17):
        draws = [random_draw(rng, rng.randrange(5), vocab_size) for _ in range(num_draws)]
        assert many.sample(logits, draws) == alone.sample(logits, draws)

    many._processor.record_loops()
    many.sample(logits, [Draw(0, Sampling(top_p=0.9, num_top_logprobs=1))])
    passes_and_conclusions = [count for _, count in many._processor.take_loops()]
    assert passes_and_conclusions == [NUM_THREADS, 1] * 4


@pytest.mark.slow
def test_the_pool_is_free_of_races(tmp_path, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # `make sanitize` loads another sanitizer
    compiler, program = os.environ.get("CXX", "g++"), tmp_path / "stress"
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    sources = Path(__file__).with_name("stress_thread_pool.cpp"), SOURCE / "thread_pool.cpp"
    flags = "-std=c++20", "-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{SOURCE}"
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)
    ended = subprocess.run([program], capture_output=True, text=True, timeout=300, check=False)
    if "unexpected memory mapping" in ended.stderr:
        pytest.skip("this ThreadSanitizer cannot run under this kernel's address randomisation")
    assert ended.returncode == 0, ended.stdout + ended.stderr
