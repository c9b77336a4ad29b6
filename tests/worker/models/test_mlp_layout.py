"""However a checkpoint stores its experts, each rank reads the same matrices."""

from pathlib import Path

import pytest
import torch

from stanchion_worker.models.mlp_layout import SEPARATE, UNGATED, MlpLayout, read_experts
from stanchion_worker.models.scope import Scope
from stanchion_worker.shard import Shard
from stanchion_worker.weights.reader import WeightReader
from stanchion_worker.weights.source import Entry, Source

COUNT = 3
GRANITE = MlpLayout("input_linear", "input_linear", "output_linear")


def scope_of(tensors, shard):
    entries = {name: Entry("F32", tuple(x.shape), lambda x=x: x) for name, x in tensors.items()}
    return Scope(None, WeightReader(Source(Path("model"), entries), torch.float32), shard)


def modules(**stacks):
    return {
        f"experts.{index}.{name}.weight": matrix
        for name, stack in stacks.items()
        for index, matrix in enumerate(stack)
    }


def stacked(gate_up, down):
    return {"experts.gate_up_proj": gate_up, "experts.down_proj": down}


def stored_as(kind, gate, up, down):
    halves, by_turns = torch.cat([gate, up], 1), torch.stack([gate, up], 2).flatten(1, 2)
    return {
        "modules": (SEPARATE, modules(gate_proj=gate, up_proj=up, down_proj=down)),
        "fused modules": (GRANITE, modules(input_linear=halves, output_linear=down)),
        "stacked": (SEPARATE, stacked(halves, down)),
        "transposed": (SEPARATE, stacked(halves.mT, down.mT)),
        "interleaved": (MlpLayout(is_interleaved=True), stacked(by_turns.mT, down.mT)),
        "named stacks": (GRANITE, {"input_linear.weight": halves, "output_linear.weight": down}),
        "ungated": (UNGATED, {"experts.up_proj": up, "experts.down_proj": down}),
    }[kind]


@pytest.mark.parametrize("shape", [(7, 10), (5, 10), (10, 10)], ids=str)  # some stacks are square
@pytest.mark.parametrize(
    "kind",
    ["modules", "fused modules", "stacked", "transposed", "interleaved", "named stacks", "ungated"],
)
def test_a_rank_reads_its_inner_columns_of_every_expert(kind, shape):
    gate, up, down = torch.randn(3, COUNT, *shape, generator=torch.Generator().manual_seed(0))
    layout, tensors = stored_as(kind, gate, up, down.mT)
    for shard in (Shard(rank, 3) for rank in range(3)):
        own = list(shard.part(shape[0]))
        experts = list(read_experts(scope_of(tensors, shard), layout, COUNT, shape, False))
        expected = {"up": up[:, own], "down": down[:, own].mT}
        if layout.gate:
            expected["gate"] = gate[:, own]
        for name, matrices in expected.items():
            read = [getattr(each, name).weight.dequantised(torch.float32) for each in experts]
            assert torch.equal(torch.stack(read), matrices), name
        assert (experts[0].gate is None) == (layout.gate is None)


def test_an_expert_is_not_looked_for_until_it_is_wanted():
    up = torch.ones(1, 4, 8)
    scope = scope_of(modules(up_proj=up, down_proj=up.mT), Shard())
    first = next(read_experts(scope, UNGATED, 50_000, (4, 8), False))
    assert first.up.name == "experts.0.up_proj"
