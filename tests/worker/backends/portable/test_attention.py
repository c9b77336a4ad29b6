"""Paged attention against its declaration, worked out for one token and head at a time."""

import math
from dataclasses import replace

import pytest
import torch

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import AttentionSpec, BidirectionalSpec, Indexer, Sharpening
from stanchion_worker.plan import Chunk, StepPlan, Window
from stanchion_worker.weights.weight import Floats

NUM_TOKENS, FREQUENCIES = 40, (1.0, 0.1)
PLAIN = AttentionSpec(num_heads=4, num_kv_heads=2, head_size=8, rope_frequencies=FREQUENCIES)


def noise(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(NUM_TOKENS, *shape, generator=generator)


def rotated(heads, frequencies=FREQUENCIES, first=0, gain=1):
    result = heads.clone()
    for index, frequency in enumerate(frequencies, first):
        pair = [index, index + len(frequencies)]
        turns = torch.exp(1j * frequency * torch.arange(NUM_TOKENS))[:, None]
        turned = torch.view_as_complex(heads[..., pair].contiguous()) * turns * gain
        result[..., pair] = torch.view_as_real(turned)
    return result


def outputs(layers, build, *inputs, cut=23):
    """Of two steps, in a pool that starts as NaN."""
    sizes = {"context_length": NUM_TOKENS, "max_step_tokens": NUM_TOKENS}
    geometry = Geometry(layers=layers, weight_dtype=torch.float32, **sizes)
    backend = PortableBackend(geometry, torch.device("cpu"))
    embeds, apply = [backend.embedding(Floats(x.flatten(1))) for x in inputs], build(backend)
    backend.allocate_cache(6, torch.full((6, backend.block_bytes), 255, dtype=torch.uint8))
    for tokens in filter(None, (range(cut), range(cut, NUM_TOKENS))):
        chunk = Chunk(tokens.start, len(tokens), [4, 0, 2], ([1, 5, 3],))
        backend.begin(StepPlan(list(tokens), [chunk], [], []))
        yield apply(*(embed() for embed in embeds))


def defined(spec, queries, keys, values, sinks=None):
    queries = rotated(queries, spec.rope_frequencies, gain=spec.rope_gain)
    keys, result = rotated(keys, spec.rope_frequencies), torch.empty_like(queries)
    for position in range(NUM_TOKENS):
        seen = slice(spec.window.start(position) if spec.window else 0, position + 1)
        for head, query in enumerate(queries[position]):
            scores = keys[seen, head // 2] @ query * spec.scale
            if x := spec.sharpening:
                scores *= 1 + x.strength * math.log(1 + (position + x.lead) // x.period)
            if spec.score_cap:
                scores = spec.score_cap * (scores / spec.score_cap).tanh()
            total = scores.exp().sum() + (0 if sinks is None else sinks[head].exp())
            result[position, head] = scores.exp() @ values[seen, head // 2] / total
    return result.flatten(1)


@pytest.mark.parametrize("sinks", [None, torch.tensor([-1.0, 0.0, 1.0, 3.0])])
@pytest.mark.parametrize(
    "fields",
    [
        {"window": Window(5), "rope_gain": 1.3, "score_cap": 1.5},
        {"window": Window(9, is_fixed=True), "sharpening": Sharpening(0.4, 7, 1)},
        {"rope_frequencies": (), "custom_scale": 0.2},
    ],
)
def test_a_group_in_a_shared_pool_attends_as_its_spec_says(fields, sinks):
    spec, qkv, others = replace(PLAIN, **fields), noise(8, 8), noise(4, 8)

    def build(ops):
        first, own, shared = ops.attention(0), ops.attention(2, sinks), ops.shared_attention(2)
        return lambda x, queries: torch.cat([own(x), first(-x), shared(queries)], dim=1)

    queries, keys, values = qkv.split([4, 2, 2], dim=1)
    expected = [
        defined(spec, queries, keys, values, sinks),
        defined(PLAIN, -queries, -keys, -values),
        defined(spec, others, keys, values),
    ]
    actual = torch.cat(list(outputs((PLAIN, spec, spec), build, qkv, others)))
    torch.testing.assert_close(actual, torch.cat(expected, dim=1))


def test_an_indexer_picks_the_best_tokens_and_the_earlier_of_equals():
    spec = replace(PLAIN, num_kv_heads=1, latent_size=4, rope_gain=1.2, indexer=Indexer(1, 6, 9))
    inputs = queries, latents, probes, index_keys, weights = (
        *(noise(4, 8), noise(1, 8)),
        *(noise(2, 6)[:, :1], noise(1, 6), noise(1)),
    )
    identity = torch.eye(4).expand(4, 4, 4)
    actual = outputs((spec,), lambda ops: ops.latent_attention(0, identity, identity), *inputs)
    merits = weights * (rotated(probes, gain=1.2)[:, 0] @ rotated(index_keys)[:, 0].T).relu()
    queries, latents = rotated(queries, first=4, gain=1.2), rotated(latents, first=4)[:, 0]
    for position, row in enumerate(torch.cat(list(actual))):
        picked = sorted(range(position + 1), key=(-merits[position]).tolist().__getitem__)[:9]
        shares = (queries[position] @ latents[picked].T * spec.scale).softmax(1)
        torch.testing.assert_close(row, (shares @ latents[picked, :4]).flatten())


def test_an_encoders_token_sees_both_ways_within_its_reach():
    qkv, bias = noise(3, 2, 8), noise(2)[:7].T
    spec = BidirectionalSpec(num_heads=2, rope_frequencies=FREQUENCIES, reach=6, distance_bias=bias)
    (actual,) = outputs((), lambda ops: ops.bidirectional_attention(spec), qkv, cut=0)
    queries, keys, values = rotated(qkv[:, 0]), rotated(qkv[:, 1]), qkv[:, 2]
    for position, row in enumerate(actual):
        seen = torch.arange(max(position - 6, 0), min(position + 7, NUM_TOKENS))
        scores = (keys[seen] * queries[position]).sum(2) / 8**0.5
        shares = (scores + bias.T[(seen - position).clamp(-3, 3) + 3]).softmax(0)
        torch.testing.assert_close(row, (shares[..., None] * values[seen]).sum(0).flatten())
