"""Checks an adapter against the model, and packs this rank's part of it."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stanchion_shared.errors import StartupError, bad_request
from stanchion_worker.adapters.base_model import BaseModel
from stanchion_worker.adapters.errors import MERGE, UnusableError
from stanchion_worker.adapters.peft_config import PeftConfig, read_config
from stanchion_worker.adapters.peft_tensors import NESTED, AdapterFiles, ModuleUpdate, read_tensors
from stanchion_worker.adapters.sites import OUTPUT_LAYER, Adapting, Site
from stanchion_worker.checkpoint.text_part import is_of_tower
from stanchion_worker.operations import AdapterOperations, LowRank, PackedAdapter
from stanchion_worker.runner import RunnerOptions

_LEAVE_OUT = f"leave it out of target_modules, or {MERGE}"
_TWICE = "has two updates for one module; save one adapter at a time"


class _OtherModelError(UnusableError):
    pass


@dataclass(frozen=True, eq=False)
class FittedAdapter:
    digest: str
    packed: PackedAdapter
    tower_updates: Mapping[str, tuple[NDArray[np.float32], NDArray[np.float32]]]

    @property
    def num_bytes(self) -> int:
        in_tower = sum(down.nbytes + up.nbytes for down, up in self.tower_updates.values())
        return self.packed.num_bytes + in_tower


class Fitting:
    def __init__(
        self,
        backend: AdapterOperations[Any],
        built: Adapting[Any],
        base: BaseModel,
        options: RunnerOptions,
    ) -> None:
        self._backend, self._base = backend, base
        self._takes_images = options.takes_images
        # The first rank alone sees to it that nothing in an adapter is left over.
        self._is_first_rank = options.shard.group_rank == 0
        self._sites = [{base.own_name(site.module): site for site in each} for each in built.sites]
        self._declined = built.declined
        self._by_module = {name: site for each in self._sites for name, site in each.items()}
        self.modules = list(self._by_module)

    def fit(self, files: AdapterFiles, elsewhere: Set[str] = frozenset()) -> FittedAdapter:
        """On any thread. Other stages have the modules that are `elsewhere`."""
        try:
            config = read_config(files.config)
            return self._fit(files, config, elsewhere)
        except _OtherModelError as error:
            base = config.base_model_name_or_path
            remedy = f"it names {base} as its model" if base else "serve the one it was trained on"
            reason = f"does not fit this model: it {error}; {remedy}"
        except UnusableError as error:
            reason = str(error)
        except OverflowError as error:
            reason = f"has values that are too large for {error}; serve with another --dtype"
        except MemoryError:
            reason = "does not fit in the worker's memory; free some, or use a lower rank"
        except StartupError as error:
            reason = f"cannot be compared with the model's files: {error}"
        raise bad_request(f"the adapter {files.folder} {reason}")

    def _fit(self, files: AdapterFiles, config: PeftConfig, elsewhere: Set[str]) -> FittedAdapter:
        listed, others = read_tensors(files, config)
        updates = {self._base.own_name(update.module): update for update in listed}
        if len(updates) < len(listed):
            raise UnusableError(_TWICE)
        self._orient_stacks(updates)
        for module, update in updates.items():
            if module in self._declined:
                raise UnusableError(
                    f"adapts {update.module}, but routed experts, routers and kv_b_proj can be "
                    f"adapted only on the cpu and portable backends; {_LEAVE_OUT}"
                )
            if site := self._by_module.get(module):
                self._check_update(update, site)
        in_tower = {}
        if self._is_first_rank:
            in_tower = {name: x for name, x in updates.items() if is_of_tower(f"{name}.")}
            placed = {*self._by_module, *elsewhere, *in_tower}
            if strays := [name for name in updates if name not in placed]:
                raise self._why_unplaced(strays[0], updates[strays[0]])
            in_tower = self._for_tower(in_tower, is_all=len(in_tower) == len(updates))
            for name, values in others.items():
                self._check_unchanged(name, values)
        own = [_own_part(spellings, updates) for spellings in self._sites]
        arrays = {k: (x.matrices.down.numpy(), x.matrices.up.numpy()) for k, x in in_tower.items()}
        return FittedAdapter(files.digest(), self._backend.pack_adapter(own), arrays)

    def _orient_stacks(self, updates: dict[str, ModuleUpdate]) -> None:
        """In some families and releases PEFT takes the experts' outputs for their inputs.

        A square stack does not show that, and goes as its neighbour does.
        """
        sites = {name: x for name in updates if (x := self._by_module.get(name)) and x.expert}
        turned = {
            name.rpartition(".")[0]
            for name, site in sites.items()
            if updates[name].shape != site.shape == updates[name].transposed().shape
        }
        for name in sites:
            if name.rpartition(".")[0] in turned:
                updates[name] = updates[name].transposed()

    def _check_update(self, update: ModuleUpdate, site: Site) -> None:
        if update.is_lookup != site.is_lookup:
            raise _OtherModelError(f"takes {update.module} for another kind of module")
        _check_shape(update.module, update.shape, site.shape)
        if update.rank > (limit := self._backend.max_adapter_rank):
            raise UnusableError(
                f"has rank {update.rank} in {update.module}, and the limit is {limit}; raise "
                "--max-lora-rank"
            )

    def _why_unplaced(self, module: str, update: ModuleUpdate) -> UnusableError:
        parent = re.sub(r"(?<=\.experts)\..*", "", module)  # a checkpoint may stack them or not
        has_others = parent != module and any(x.startswith(f"{parent}.") for x in self.modules)
        if has_others or not self._base.has_module(parent):
            return _OtherModelError(f"adapts {update.module}, which the model lacks")
        return UnusableError(
            f"adapts {update.module}, but only linear layers and the tokens' embedding can be "
            f"adapted; {_LEAVE_OUT}"
        )

    def _for_tower(
        self, updates: dict[str, ModuleUpdate], *, is_all: bool
    ) -> dict[str, ModuleUpdate]:
        """Where no image can come they would change no answer."""
        if not self._takes_images:
            if is_all:
                raise UnusableError("adapts only a vision tower, and this worker takes no images")
            return {}
        for module, update in updates.items():
            if update.is_lookup:
                raise UnusableError(
                    f"adapts the tower's table {update.module}, which is not supported; {MERGE}"
                )
            if entry := self._base.floats(f"{module}.weight"):
                _check_shape(update.module, update.shape, entry.shape)
            elif not self._base.has_module(module):
                raise _OtherModelError(f"adapts {update.module}, which the model lacks")
        return updates

    def _check_unchanged(self, name: str, values: Tensor) -> None:
        module, _, kind = self._base.own_name(name.replace(NESTED, "")).rpartition(".")
        if is_of_tower(f"{module}.") and not self._takes_images:
            return
        site = self._by_module.get(module) if kind == "weight" else None
        if site and (site.is_lookup or module == OUTPUT_LAYER):
            _check_shape(module, tuple(values.shape), site.excerpt.shape)
        own = [entry] if (entry := self._base.floats(f"{module}.{kind}")) else []
        if site and module == OUTPUT_LAYER and not self._base.has_module(module):
            own = self._base.floats_of_shape(site.excerpt.shape)  # it is tied, or renamed
        if site and NESTED in name and not own:
            return  # PEFT saves an adapted table's frozen weights, which no quantised copy equals
        if not any(_are_same(entry.load(), values) for entry in own):
            setting = "bias" if kind == "bias" else "modules_to_save"
            raise UnusableError(
                f"has its own {name} ({setting}), which differs from the model's; {MERGE}"
            )


def _own_part(spellings: dict[str, Site], updates: dict[str, ModuleUpdate]) -> LowRank | None:
    found = [site.own_part(updates[x].matrices) for x, site in spellings.items() if x in updates]
    if len(found) > 1:
        raise UnusableError(_TWICE)
    return found[0] if found else None


def _are_same(own: Tensor, given: Tensor) -> bool:
    """Either may be a rounded copy of the other."""
    return own.to(given.dtype).equal(given) or given.to(own.dtype).equal(own)


def _check_shape(module: str, given: tuple[int, ...], own: tuple[int, ...]) -> None:
    if given == own:
        return
    is_table = re.search(r"(embed_tokens|lm_head|wte)$", module) is not None
    if is_table and given[1:] == own[1:] and given > own:
        raise UnusableError(
            f"has {given[0]} tokens in {module} where the model has {own[0]}, and added tokens "
            f"are not supported; {MERGE}"
        )
    raise _OtherModelError(f"takes {module} to be {list(given)}, where the model has {list(own)}")
