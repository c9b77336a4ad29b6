"""An adapter's two files, and the updates that they describe."""

import hashlib
import io
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from stanchion_shared.errors import bad_request
from stanchion_worker.adapters.errors import MERGE, SAVE_AGAIN, UnusableError
from stanchion_worker.adapters.peft_config import PeftConfig
from stanchion_worker.checkpoint.adapter_files import CONFIG, files_to_read
from stanchion_worker.operations import LowRank

_WRAPPER = "base_model.model."
_STACKS = ("gate_up_proj", "up_proj"), ("down_proj",)  # what the two of a layer may be called
NESTED = ".base_layer"  # in a name, for what one of PEFT's layers wraps
# A training script that saves the state itself leaves the adapter's own name in.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?"
)


class AdapterFiles(msgspec.Struct, frozen=True):
    """Read once, so that the digest is of what is computed with, on every rank."""

    folder: str
    config: bytes
    weights_name: str
    weights: bytes

    @classmethod
    def read(cls, folder: Path) -> "AdapterFiles":
        try:
            config, weights = files_to_read(lambda name: (folder / name).is_file(), folder)
            contents = (folder / config).read_bytes(), (folder / weights).read_bytes()
        except OSError as error:
            raise bad_request(f"cannot read the adapter {folder}: {error.strerror}") from None
        return cls(str(folder), contents[0], weights, contents[1])

    def digest(self) -> str:
        state = hashlib.sha256(hashlib.sha256(self.config).digest())
        state.update(self.weights)
        return state.hexdigest()


@dataclass(frozen=True)
class ModuleUpdate:
    module: str  # as the adapter names it
    is_lookup: bool
    matrices: LowRank  # for a stack of experts, each has them as its first axis

    @property
    def rank(self) -> int:
        return self.matrices.up.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """As its module's weight has it."""
        *count, outputs, _ = self.matrices.up.shape
        inputs = self.matrices.down.shape[-1]
        return (inputs, outputs) if self.is_lookup else (*count, outputs, inputs)

    def transposed(self) -> "ModuleUpdate":
        return replace(self, matrices=LowRank(self.matrices.up.mT, self.matrices.down.mT))


def read_tensors(
    files: AdapterFiles, config: PeftConfig
) -> tuple[list[ModuleUpdate], dict[str, Tensor]]:
    """The updates, and by name the tensors that would replace the model's own."""
    factors: defaultdict[tuple[str, bool], dict[str, Tensor]] = defaultdict(dict)
    others = {}
    for stored_name, tensor in sorted(_load(files).items()):
        name = stored_name.removeprefix(_WRAPPER)
        if factor := _FACTOR.fullmatch(name):
            sides = factors[factor["module"], bool(factor["table"])]
            if sides.setdefault(factor["side"], tensor) is not tensor:
                raise UnusableError(f"has {name} twice; {SAVE_AGAIN}")
        elif ".lora_" in name:
            raise UnusableError(f"has {name}, which is no part of plain LoRA; {MERGE}")
        else:
            others[name] = tensor
    if not factors:
        raise UnusableError(f"has no LoRA tensors in its {files.weights_name}; {SAVE_AGAIN}")
    return [_update(*key, sides, config) for key, sides in factors.items()], others


def _load(files: AdapterFiles) -> dict[str, Tensor]:
    try:
        if files.weights_name.endswith(".safetensors"):
            return safetensors.torch.load(files.weights)
        loaded = torch.load(io.BytesIO(files.weights), map_location="cpu", weights_only=True)
        return {str(name): tensor.detach().to_dense() for name, tensor in loaded.items()}
    except MemoryError:
        raise
    except Exception as error:  # each library has errors of its own, and pickle any
        if files.weights.startswith(b"version https://git-lfs"):
            raise UnusableError(
                f"has only Git LFS's pointer as its {files.weights_name}; run `git lfs pull`"
            ) from None
        raise UnusableError(
            f"has an {files.weights_name} that is damaged, or holds more than tensors; {SAVE_AGAIN}"
        ) from error


def _update(
    module: str, is_lookup: bool, sides: dict[str, Tensor], config: PeftConfig
) -> ModuleUpdate:
    if len(sides) < 2:
        raise UnusableError(f"has only one of the two matrices of {module}; {SAVE_AGAIN}")
    down, up, stack = sides["A"], sides["B"], _stack_named(module, config)
    module = stack or module
    key = f"{module}.weight" if config.targets(f"{module}.weight") else module
    rank = config.rank(key)
    count = max(len(down) // rank, 1) if stack and down.dim() else 1
    if down.dim() > 2:
        raise UnusableError(f"adapts the convolution {module}, which is not supported; {MERGE}")
    if not (down.dim() == up.dim() == 2 and len(down) == up.shape[1] == count * rank):
        raise UnusableError(
            f"has matrices of {list(down.shape)} and {list(up.shape)} for {module}, to which its "
            f"{CONFIG} gives rank {rank}; take both files from the same adapter"
        )
    if not (down.is_floating_point() and up.is_floating_point()):
        raise UnusableError(f"has matrices for {module} that are not floats; {SAVE_AGAIN}")
    if stack:  # its two matrices order their ranks and experts in opposite ways
        down = torch.unflatten(down, 0, (count, rank))
        up = torch.unflatten(up, 1, (rank, count)).permute(2, 0, 1)
    matrices = LowRank(down.float(), up.float().contiguous() * config.scale(key))
    if not (matrices.down.isfinite().all() and matrices.up.isfinite().all()):
        raise UnusableError(
            f"has values for {module} that are not finite; use a checkpoint from before its "
            "training diverged"
        )
    return ModuleUpdate(module, is_lookup, matrices)


def _stack_named(module: str, config: PeftConfig) -> str | None:
    """PEFT wraps a module of experts once for each stack that it adapts, the first innermost."""
    parent, depth = module.replace(NESTED, ""), module.count(NESTED)
    if not parent.endswith(".experts"):
        return None
    targeted = ([x for x in names if config.targets(f"{parent}.{x}")] for names in _STACKS)
    stacks = [f"{parent}.{names[0]}" for names in targeted if names]
    return stacks[-1 - depth] if depth < len(stacks) else None
