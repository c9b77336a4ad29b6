"""Small valid values, with whatever a test cares about filled in."""

import itertools
import json

from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import Attempt
from stanchion_shared.wire.sequences import SequenceSpec

_ids = itertools.count()


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def card(**fields):
    defaults = {
        "model": "model",
        "boot_id": "boot",
        "context_length": 8192,
        "block_size": 16,
        "num_blocks": 1024,
        "max_num_sequences": 256,
        "xgrammar_version": "0",
        "assets_id": "assets",
        "weights_id": "weights",
        "fingerprint": "fingerprint",
        "backend": "fake",
    }
    return Card(**defaults | fields)


def attempt(prompt_ids, max_tokens=4, **fields):
    of_spec = {name: fields.pop(name) for name in SequenceSpec.__struct_fields__ if name in fields}
    defaults = {
        "sequence_id": f"s{next(_ids)}",
        "number": 0,
        "gateway": "gateway",
        "model": "model",
        "assets_id": "assets",
        "spec": SequenceSpec(list(prompt_ids), max_tokens, **of_spec),
    }
    return Attempt(**defaults | fields)


def assets(num_tokens=64, vocab_size=64):
    tokenizer = {"model": {"vocab": {f"t{id_}": id_ for id_ in range(num_tokens)}}}
    return ModelAssets(json.dumps(tokenizer), vocab_size, eos_token_ids=(2,))
