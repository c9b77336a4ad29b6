"""Another package's backend, for a device with fixed blocks, aligned prefills and no mixed steps.

The portable backend does its arithmetic. It gives up on any step that such a device would refuse.
"""

from dataclasses import replace

from stanchion_worker.backends.builtin import load_runner
from stanchion_worker.runner import DeviceError

BLOCK_SIZE = 64
ALIGNMENT = 32


class StrictRunner:
    def __init__(self, options):
        self._model = load_runner("portable", replace(options, device="cpu", block_size=BLOCK_SIZE))
        self.traits = replace(
            self._model.traits,
            backend="strict",
            resume_alignment=ALIGNMENT,
            takes_mixed_steps=False,
        )

    def forward(self, plan):
        prefills = [chunk for chunk in plan.chunks if chunk.num_tokens > 1]
        if prefills and prefills != plan.chunks:
            raise DeviceError("a step mixes prefill and decode")
        if any(chunk.start % ALIGNMENT for chunk in prefills):
            raise DeviceError("a prefill starts between two tiles")
        self._model.forward(plan)

    def sample(self, draws):
        return self._model.sample(draws)
