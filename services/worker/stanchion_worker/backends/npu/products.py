"""Decides which weights torch-npu's grouped and weight-only products get, and tells of the rest."""

import logging
import math
from collections.abc import Sequence

import torch

from stanchion_worker.backends.npu import limits, stacks, weight_only
from stanchion_worker.backends.npu.experts import GroupedExperts, matrices_of
from stanchion_worker.backends.npu.gating import Gating
from stanchion_worker.backends.npu.weight_only import WeightOnlyLinear
from stanchion_worker.operations import (
    Activation,
    ClampedSwiglu,
    FeedForward,
    Projection,
    Router,
    joined_bias,
)
from stanchion_worker.weights.quantised import Quantised

log = logging.getLogger(__name__)

# The check that weights fit counts them as stored. Codes of 5 and 6 bits take 8 here and factors
# take 16, so that growth is kept to what the default --gpu-memory-utilization leaves unclaimed.
_GROWTH_SHARE = 0.1


class Products:
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._spare_bytes = _GROWTH_SHARE * torch.get_device_module(device).mem_get_info(device)[1]
        self._notes: dict[str, int] = {}  # with their levels

    def linear(self, parts: Sequence[Projection], is_a_copy: bool) -> WeightOnlyLinear | None:
        """`is_a_copy` if the portable packed form is held too."""
        weights = [part.weight for part in parts if isinstance(part.weight, Quantised)]
        if len(weights) < len(parts):
            return None
        try:
            growth = sum(map(weight_only.held_bytes, weights))
            self._check_room(growth := growth - (0 if is_a_copy else _stored_bytes(parts)))
            product = WeightOnlyLinear(weights, joined_bias(parts), self._dtype, self._device)
        except limits.LimitError as error:
            note = "some quantised weights are widened by torch in each step, which is slower"
            self._notes[f"{note}: torch-npu's product needs {error}"] = logging.INFO
            return None
        self._keep(growth, product.rounds_scales)
        return product

    def experts(
        self,
        router: Router,
        choose: Gating,
        experts: Sequence[FeedForward],
        activation: Activation | ClampedSwiglu,
    ) -> GroupedExperts | None:
        try:
            self._check_room(growth := sum(map(_growth_of_stack, matrices_of(experts))))
            mixture = GroupedExperts(router, choose, experts, activation, self._dtype, self._device)
        except limits.LimitError as error:
            note = "some layers run their experts one by one and without graphs, which is slower"
            self._notes[f"{note}: torch-npu's grouped product needs {error}"] = logging.WARNING
            return None
        self._keep(growth, mixture.rounds_scales)
        return mixture

    def log_notes(self) -> None:
        """Each once, however many layers it concerns."""
        for note, level in self._notes.items():
            log.log(level, "%s", note)
        self._notes.clear()

    def _check_room(self, growth: int) -> None:
        if growth > self._spare_bytes:
            raise limits.LimitError(
                f"wider codes or scales, which would add over {_GROWTH_SHARE:.0%} of the "
                "device's memory; more ranks would make room"
            )

    def _keep(self, growth: int, rounds_scales: bool) -> None:
        self._spare_bytes -= growth
        if rounds_scales:
            name, error = str(self._dtype).removeprefix("torch."), torch.finfo(self._dtype).eps / 2
            note = f"torch-npu takes some weights' scales in {name}, which rounds them"
            self._notes[f"{note} by about {error:.2%} at most"] = logging.INFO


def _growth_of_stack(experts: stacks.Matrices) -> int:
    parts = [part for expert in experts for part in expert]
    if all(isinstance(part.weight, Quantised) for part in parts):
        return stacks.held_bytes(experts) - _stored_bytes(parts)
    return 0


def _stored_bytes(parts: Sequence[Projection]) -> int:
    weights = (part.weight for part in parts if isinstance(part.weight, Quantised))
    return math.ceil(sum(math.prod(each.shape) * each.bits for each in weights) / 8)
