"""Runs adapters by hand, and has peft write and run the same."""

import re
import warnings

import torch
from msgspec import structs

from stanchion_worker.adapters.peft_tensors import AdapterFiles
from tests.worker.backends.hand_cache import ranks_of
from tests.worker.backends.stepping import random_tokens

TOKENS = random_tokens(70, vocab_size=90)  # enough for a long rope's long factors
POOL = {"kv_cache_bytes": 2**24}

_REFUSED = re.compile(r"wpe|embed_positions")
_ROUTING = re.compile(r"\.experts\.(?!.*bias)|\.(gate|router)(\.\w+)?\.weight$")


class Adapted:
    """Looks like a `ModelRunner`, all of whose chunks use the adapter in one slot."""

    def __init__(self, runner, folder, slot=1):
        self._runner, self._slot = runner, slot
        self.runners, self.traits = ranks_of(runner), runner.traits
        modules = {module for rank in self.runners for module in rank.fitting.modules}
        for rank in self.runners:
            rank.place_adapter(slot, rank.fitting.fit(AdapterFiles.read(folder), modules))

    def forward(self, plan):
        chunks = [structs.replace(chunk, adapter=self._slot) for chunk in plan.chunks]
        self._runner.forward(structs.replace(plan, chunks=chunks))

    @property
    def logits(self):
        return self._runner.logits


def write_with_peft(model_folder, folder, tokens=TOKENS, strength=0.1, *, routes=True, **config):
    """By default for every linear layer and table that we take. Returns peft's logprobs.

    `routes` includes any routed experts and their routers.
    """
    import peft
    from transformers.pytorch_utils import Conv1D

    from stanchion_worker.checkpoint.model_files import read_json
    from tests.architectures import model_class

    kind = model_class(read_json(model_folder / "config.json"))
    model = kind.from_pretrained(model_folder, dtype=torch.float32, attn_implementation="eager")
    targets = [
        re.escape(name)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
        if not (_REFUSED.search(name) or _ROUTING.search(f"{name}.weight"))
    ]
    parameters = [name for name, _ in model.named_parameters() if routes and _ROUTING.search(name)]
    defaults = {"target_modules": "|".join(targets), "target_parameters": parameters or None}
    config = defaults | {"r": 5, "lora_alpha": 10} | config
    if config["target_modules"] == defaults["target_modules"]:
        model.config.model_type = "any"  # for some, peft would rewrite the targets or refuse them
    generator = torch.Generator().manual_seed(0)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
        for name, values in model.named_parameters():
            if "lora_" in name:
                size = 1 if "embedding_A" in name else values.shape[1] ** -0.5
                size *= strength if "_B" in name else 1
                values.copy_(torch.randn(values.shape, generator=generator) * size)
        model.save_pretrained(folder)
        return model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(1)
