"""The matrix forms against the recurrences as they are declared, token by token."""

import pytest
import torch
from torch.nn import functional

from stanchion_worker.backends.base import Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.operations import Convolution, DeltaRule, StateSpace
from stanchion_worker.plan import Chunk, StateWrite, StepPlan
from stanchion_worker.weights.weight import Floats

NUM_TOKENS = 150
RATES = torch.tensor([-0.01, -0.3, -2.0, -300.0])  # the last would ruin a difference of sums


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def convolution(spec, rows):
    padded = functional.pad(rows[:, :10].T, (3, 0))
    mixed = functional.conv1d(padded, spec.weight.double()[:, None], spec.bias.double(), groups=10)
    return torch.cat([functional.silu(mixed.T), rows[:, 10:]], dim=1)


def delta_rule(spec, rows):
    matrices, results = rows.new_zeros(4, 8, 6), []
    for row in rows:
        queries, keys, values, a, b = row.split([16, 16, 24, 4, 4])
        for head, matrix in enumerate(matrices):
            query, key = (x.view(2, 8)[head // 2] for x in (queries, keys))
            query, key = (x / (x @ x + 1e-6).sqrt() for x in (query, key))
            matrix *= (spec.rates[head] * functional.softplus(a + spec.step_bias)[head]).exp()
            matrix += key.outer(b[head].sigmoid() * (values.view(4, 6)[head] - key @ matrix))
            results.append(query @ matrix / 8**0.5)
    return torch.cat(results).view(len(rows), -1)


def state_space(spec, rows):
    matrices, results = rows.new_zeros(4, 8, 6), []
    for row in rows:
        x, b, c, dt = row.split([24, 16, 16, 4])
        steps = functional.softplus(dt + spec.step_bias).clamp(*spec.step_limits)
        for head, (matrix, step, own) in enumerate(zip(matrices, steps, x.view(4, 6), strict=True)):
            matrix *= (spec.rates[head] * step).exp()
            matrix += b.view(2, 8)[head // 2].outer(step * own)
            results.append(c.view(2, 8)[head // 2] @ matrix + spec.skips[head] * own)
    return torch.cat(results).view(len(rows), -1)


SIZES = {"key_size": 8, "value_size": 6, "rates": RATES, "step_bias": noise(4)}
CASES = {
    convolution: (Convolution(weight=noise(10, 4), bias=noise(10), activation="silu"), 13),
    delta_rule: (DeltaRule(num_key_heads=2, **SIZES), 64),
    state_space: (StateSpace(num_groups=2, skips=noise(5)[1:], step_limits=(0.1, 2), **SIZES), 60),
}


@pytest.mark.parametrize("definition", CASES)
def test_a_recurrence_resumes_from_any_state_that_it_wrote(definition):
    spec, width = CASES[definition]
    geometry = Geometry(
        layers=(),
        states=(7, spec.state_size),
        weight_dtype=torch.float32,
        context_length=NUM_TOKENS,
        max_step_tokens=NUM_TOKENS,
    )
    backend, rows = PortableBackend(geometry, torch.device("cpu")), noise(NUM_TOKENS, width)
    embed, apply = backend.embedding(Floats(rows)), getattr(backend, definition.__name__)(1, spec)
    run, expected = backend.prepare(lambda: apply(embed()), 8), definition(spec, rows.double())
    slots = torch.arange(8).view(-1, geometry.layout.blocks_per_state).tolist()

    def check(*chunks):
        tokens = [x.start + index for x in chunks for index in range(x.num_tokens)]
        actual = run(StepPlan(tokens, list(chunks), [], []))
        torch.testing.assert_close(actual, expected[tokens].float(), atol=2e-5, rtol=2e-5)

    check(Chunk(0, 140, [], state_writes=(StateWrite(2, slots[0]), StateWrite(77, slots[1]))))
    check(
        Chunk(2, 1, [], state=slots[0], state_writes=(StateWrite(3, slots[2]),)),
        Chunk(77, 73, [], state=slots[1]),
        Chunk(0, 1, []),
        Chunk(77, 1, [], state=slots[1], state_writes=(StateWrite(78, slots[3]),)),
    )
    check(Chunk(3, 5, [], state=slots[2]), Chunk(78, 5, [], state=slots[3]))
