"""Opens a worker's library of adapters, with those that --lora-modules names."""

from collections.abc import Callable
from functools import partial

from msgspec import structs

from stanchion_shared.errors import RequestError, StartupError
from stanchion_shared.wire.adapters import ADAPTERS
from stanchion_shared.wire.cards import Card
from stanchion_worker.adapter_runner import AdapterRunner
from stanchion_worker.checkpoint.adapter_files import locate_adapter
from stanchion_worker.engine.adapter_library import AdapterLibrary
from stanchion_worker.runner import Runner
from stanchion_worker.settings import WorkerSettings


def open_library(
    settings: WorkerSettings, runner: Runner, card: Card, wake: Callable[[], None]
) -> tuple[AdapterLibrary | None, Card]:
    """With the card that announces it."""
    if not (runner.traits.max_loras and isinstance(runner, AdapterRunner)):
        refuse_modules(settings, f"the {card.backend} backend computes no adapters")
        return None, card
    locate = partial(locate_adapter, download_dir=settings.download_dir)
    library, adapters = AdapterLibrary(runner, locate, wake), {}
    for module in settings.lora_modules:
        try:
            adapters[module.name] = library.add(module.path)
        except RequestError as error:
            raise StartupError(f"--lora-modules {module.name}: {error}") from None
    features, max_loras = card.features | {ADAPTERS}, runner.traits.max_loras
    return library, structs.replace(card, features=features, adapters=adapters, max_loras=max_loras)


def refuse_modules(settings: WorkerSettings, reason: str) -> None:
    """--enable-lora alone only makes room, and may be meant for another model of the server."""
    if settings.lora_modules:
        raise StartupError(f"--lora-modules cannot be served, since {reason}; merge the adapter")
