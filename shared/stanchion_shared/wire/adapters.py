"""LoRA adapters, as the services speak of them."""

import msgspec

ADAPTERS = "adapters"  # the feature of workers that honour `SequenceSpec.adapter`


class Adapter(msgspec.Struct, frozen=True):
    """Any worker can read it from its source, and uses it only if the digest is still the same."""

    digest: str  # of its configuration and weights
    source: str  # a folder, or a repository on the hub
    revision: str | None = None  # the latter's commit


class NamedAdapter(msgspec.Struct, frozen=True):
    """What a request's `model` stands for, if it names an adapter."""

    name: str
    base: str  # the served name of the model that it adapts
    adapter: Adapter
