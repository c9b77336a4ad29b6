"""The adapter that a prompt is answered with."""

import os
from dataclasses import dataclass

from stanchion.offline.vllm_only import ignored


@dataclass(unsafe_hash=True)
class LoRARequest:
    """`lora_path` is a PEFT adapter's folder, or its repository on the hub.

    Each call uses what the path holds then. An adapter is known by its content, so `lora_int_id`
    need not be unique, and `load_inplace` is never needed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False
    is_3d_lora_weight: bool = ignored(False)

    def __post_init__(self) -> None:
        if not self.lora_path:
            raise ValueError("lora_path is required: the adapter's folder, or its repository.")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
