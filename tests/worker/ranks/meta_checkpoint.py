"""A checkpoint of real dimensions whose tensors are on the meta device."""

import copy
import dataclasses
import json
from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion

from stanchion_worker.models.loading import read_spec
from stanchion_worker.operations import Excerpt
from stanchion_worker.runner import RunnerOptions
from stanchion_worker.shard import WHOLE
from stanchion_worker.weights import registry
from stanchion_worker.weights.source import Entry, Source
from tests.architectures import model_class

TYPES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.int8: "I8"}


def meta_model(folder, fields):
    """transformers' model for this config.json, which is written as it is given."""
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    with torch.device("meta"):
        model = model_class(vars(config)).from_config(config)
    named = {"architectures": [type(model).__name__]} | fields
    (folder / "config.json").write_text(json.dumps(named))
    return model


def saved_tensors(model):
    """The shape and type of each of a model's tensors, by the name that transformers saves."""
    state = revert_weight_conversion(model, model.state_dict())
    tied = "lm_head.weight" if getattr(model.config, "tie_word_embeddings", False) else "/"
    return {k: (tuple(x.shape), torch.bfloat16) for k, x in state.items() if not k.endswith(tied)}


def load_on_meta(folder, tensors, shard=WHOLE, **options):
    """Builds one rank. `tensors` are shapes and types by name, and the folder has config.json."""
    unread, scales = set(), Scales()

    def load(name):
        unread.discard(name)
        shape, dtype = tensors[name]
        is_scalar = shape == (1,)  # whose value a family may read
        return torch.ones(shape, dtype=dtype, device="cpu" if is_scalar else "meta")

    entries = {
        name: Entry(TYPES[dtype], shape, partial(load, name))
        for name, (shape, dtype) in tensors.items()
    }
    with mock.patch.object(registry, "open_safetensors", return_value=Source(folder, entries)):
        spec = read_spec(RunnerOptions(folder=folder, shard=shard, **options))
        unread.update(tensors)
        spec.build(scales)
    return SimpleNamespace(
        spec=spec, unread=unread, num_values=scales.num_values, num_bytes=scales.num_bytes
    )


class Scales:
    """A backend whose every operation only weighs what it is given."""

    def __init__(self):
        self.num_values = self.num_bytes = 0

    def __getattr__(self, _):
        return lambda *arguments, **named: self._weigh([arguments, named.values()])

    def tied_embedding(self, table):
        return self._weigh(table), None

    def _weigh(self, value):
        if isinstance(value, torch.Tensor):
            self.num_values += value.numel()
            self.num_bytes += value.nbytes
        elif isinstance(value, Excerpt):
            pass  # its indices tell an adapter where a weight lies, and are no weights
        elif dataclasses.is_dataclass(value):
            self._weigh(vars(value).values())
        elif isinstance(value, Iterable) and not isinstance(value, str):
            for item in value:
                self._weigh(item)
