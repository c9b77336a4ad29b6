"""Steps with adapters, run on an accelerator and on the portable backend side by side."""

import torch

from stanchion_worker.plan import Chunk, StepPlan
from tests.adapters import BLOCKS, write_adapter
from tests.checkpoints import write_llama
from tests.worker.backends.accelerators import scenarios
from tests.worker.backends.accelerators.npu_parts import relative_error
from tests.worker.backends.stepping import load

_OPTIONS = {"kv_cache_bytes": 2**21, "max_step_tokens": 4, "max_loras": 2, "max_lora_rank": 8}
_SHAPE = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}
_TOLERANCE = 0.03


class AdaptedPair:
    def __init__(self, choose, device, folder, dtype=torch.float16):
        model = write_llama(folder / "model", dtype=dtype, num_hidden_layers=1, **_SHAPE)
        modules = f"{BLOCKS}|.*embed_tokens|lm_head"
        self._adapters = [
            write_adapter(
                model, folder / str(rank), seed=rank, rank=rank, modules=modules, strength=1
            )
            for rank in (3, 8)
        ]
        self.runner = scenarios.load_on(choose, device, model, **_OPTIONS)
        self._runners = self.runner, load("portable", model, **_OPTIONS)
        assert "by torch" not in self.runner.traits.arithmetic

    def place(self, slot, index):
        for runner in self._runners:
            runner.place_adapter(slot, runner.read_adapter(self._adapters[index]))

    def step(self, position, slots, token_id=7, *, has_logits=True):
        """A token for each sequence, whose number is its block."""
        chunks = [Chunk(position, 1, [block], adapter=slot) for block, slot in enumerate(slots)]
        rows = list(range(len(slots)))[not has_logits :]
        for runner in self._runners:
            runner.forward(StepPlan([token_id] * len(slots), chunks, [], rows))
        actual, expected = (runner.logits for runner in self._runners)
        assert all(error < _TOLERANCE for error in map(relative_error, actual, expected))
        return expected


def mix_adapters(pair):
    """All but the first of the four steps suit a graph."""
    pair.place(1, 0)
    pair.place(2, 1)
    pair.step(0, [1, 0, 2], has_logits=False)
    first, base, second = pair.step(1, [1, 0, 2])
    assert min(relative_error(first, base), relative_error(second, first)) > 5 * _TOLERANCE
    pair.step(2, [0, 0, 0])
    pair.place(1, 1)
    pair.step(3, [2, 1, 1])
