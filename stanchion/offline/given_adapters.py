"""A call's `lora_request`, as the adapter of each prompt."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from stanchion.lora.request import LoRARequest
from stanchion_gateway.dispatch.adapter_loading import AdapterLoader
from stanchion_shared.errors import RequestError
from stanchion_shared.wire.adapters import NamedAdapter

ForAdapters = LoRARequest | Sequence[LoRARequest | None] | None


def listed_requests(given: Any, num_prompts: int) -> list[LoRARequest | None]:
    """`given` is one for all the prompts, or one for each. None stands for the model itself."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    listed = list(given) if is_list else [given] * num_prompts
    if wrong := [each for each in listed if not isinstance(each, LoRARequest | None)]:
        raise TypeError(
            "lora_request must be a stanchion.lora.request.LoRARequest, or one for each prompt, "
            f"got a {type(wrong[0]).__name__}."
        )
    if len(listed) != num_prompts:
        raise ValueError(
            f"There are {num_prompts} prompts but {len(listed)} LoRARequest; give one for all, or "
            "one for each."
        )
    return listed


async def read_adapters(
    loader: AdapterLoader, base: str, requests: list[LoRARequest | None]
) -> list[NamedAdapter | None]:
    """Reads each path once. Raises `ValueError` for an adapter that cannot be used."""
    by_path = {request.path: request for request in requests if request}
    if by_path and base not in loader.bases():
        raise ValueError("lora_request needs a model that was loaded with enable_lora=True.")
    adapters = {}
    for path, request in by_path.items():
        try:
            adapters[path] = await loader.check(base, _source(path))
        except RequestError as error:
            raise ValueError(f"lora_request {request.name!r}: {error.problem.message}") from None
    return [NamedAdapter(x.name, base, adapters[x.path]) if x else None for x in requests]


def _source(path: str) -> str:
    """The engine's working directory is the one that this program had when it made the `LLM`."""
    folder = Path(path).expanduser()
    return str(folder.absolute()) if folder.exists() else path
