"""Compares the paged path with a model's own forward pass, and refuses a model that differs.

Both run in float32 over the reference's cache, so the rounding of a device, a type or a
quantisation can neither hide a fault nor pass for one. The backend's turn comes once it is built.
The texts are short, since `masks.py` has proved the windows.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from stanchion_shared.errors import StartupError
from stanchion_worker.backends.base import BLOCK_UNIT, Geometry
from stanchion_worker.backends.portable.backend import PortableBackend
from stanchion_worker.models.fallback.errors import UnsuitableError
from stanchion_worker.models.fallback.float32 import compute_in_float32, project, sharing_copy
from stanchion_worker.models.fallback.inspection import Inspection
from stanchion_worker.models.fallback.own_pass import LOGITS, Expected, OwnPass, trace
from stanchion_worker.models.fallback.paged_model import PagedModel
from stanchion_worker.operations import Linear, Projection
from stanchion_worker.plan import BlockCopy, Chunk, StepPlan

_NUM_TOKENS = 11  # within a block
_NUM_FAR_TOKENS = 5
_NUM_TRIES = 3  # rounding can turn a router's near tie, but not on three texts in a row
_COMMON_TOKENS = 1000
_BACKEND_TOLERANCE = 0.5  # of the logits' spread


@dataclass(frozen=True)
class Sample:
    """A text, and the logits that the model itself gives it."""

    token_ids: list[int]
    logits: Tensor


@dataclass(frozen=True)
class _Case:
    """One chunk of a step."""

    situation: str
    span: range  # of the text
    sequence: int  # 0 or 1, which decides its blocks
    expected: dict[str, Expected]
    shift: int = 0  # of its positions


def compare_with_own_pass(
    model: nn.Module, found: Inspection, context_length: int, num_positions: int
) -> Sample:
    """The far positions are the last of `num_positions`."""
    own, paged = OwnPass(model), _PagedPass(model, found)
    # They are run as the start of a sequence, so no fixed window may begin among them.
    fixed = [x.window for x in found.layers if x.window and x.window.is_fixed]
    starts = [window.start(num_positions - 1) for window in fixed]
    far = range(max([num_positions - _NUM_FAR_TOKENS, *starts]), num_positions)
    choices = range(min(found.vocab_size, _COMMON_TOKENS))
    for seed in range(_NUM_TRIES):
        tokens = random.Random(seed).choices(choices, k=min(_NUM_TOKENS, context_length))
        tokens[-1] = found.vocab_size - 1  # which some models look up in a table of its own
        with torch.inference_mode():
            near = own(tokens)
            difference = next(_differences(own, paged, tokens, near, far), None)
        if difference is None:
            return Sample(tokens, near[LOGITS].rows)
    raise UnsuitableError(f"differs from its own forward pass {difference}")


def check_backend(
    name: str,
    sample: Sample,
    num_groups: int,
    max_step_tokens: int,
    run: Callable[[StepPlan], Tensor],
) -> None:
    """Finds only gross errors, such as an overflow, since int8 itself moves logits far."""
    tokens = sample.token_ids[:max_step_tokens]
    span = range(len(tokens))
    logits = run(StepPlan(tokens, [_chunk(span, 0, num_groups)], [], list(span)))
    actual, expected = (x - x.mean(1, keepdim=True) for x in (logits.cpu(), sample.logits))
    error = float(Expected(expected).errors(actual).median())
    if not error <= _BACKEND_TOLERANCE:
        how = f"differ from its own by {error:.0%}" if actual.isfinite().all() else "are not finite"
        raise StartupError(
            f"{name} cannot be served: on this backend its logits {how}; use wider types for "
            "--dtype and --kv-cache-dtype, and no --quantization"
        )


class _PagedPass(PortableBackend):
    """The model as it is served, except that it holds no weights of its own."""

    def __init__(self, model: nn.Module, found: Inspection) -> None:
        geometry = Geometry(
            layers=found.layers,
            weight_dtype=torch.float32,
            context_length=BLOCK_UNIT,
            max_step_tokens=2 * BLOCK_UNIT,
        )
        super().__init__(geometry, torch.device("cpu"))
        self._model = sharing_copy(model)
        self._paged = PagedModel(self._model, found, self)
        compute_in_float32(self._model)
        self._num_groups = len(geometry.groups)
        self.allocate_cache(num_blocks=2 * self._num_groups)

    def linear(self, *parts: Projection) -> Linear[Tensor]:
        (part,) = parts
        return lambda x, residual=None: project(part.weight, part.bias, x)

    def step(self, tokens: list[int], cases: list[_Case], num_copied: int = 0) -> Iterator[str]:
        """Yields the differences, with the first module that shows each.

        Before the step, that many tokens are copied from the first sequence to the second.
        """
        ids = [tokens[index] for case in cases for index in case.span]
        positions = [case.shift + index for case in cases for index in case.span]
        count = self._num_groups
        copies = [BlockCopy(x, count + x, num_copied) for x in range(count) if num_copied]
        self.begin(StepPlan(ids, [_chunk(x.span, x.sequence, count) for x in cases], copies, []))
        run = partial(self._paged, self._token_ids, torch.tensor(positions), torch.arange(len(ids)))
        outputs = trace(self._model, (1, len(ids)), lambda: run()[None])
        first_row = 0
        for case in cases:
            span = case.span
            for name, expected in case.expected.items():
                if name in outputs:
                    rows = outputs[name][0, first_row : first_row + len(span)]
                    error = float(expected.errors(rows, span.start).max())
                    if not error <= expected.tolerance:
                        yield (
                            f"{case.situation}, first in {name}, by {error:.2g} where rounding "
                            f"explains {expected.tolerance:.2g}; " + _remedy(case)
                        )
            first_row += len(span)


def _chunk(span: range, sequence: int, num_groups: int) -> Chunk:
    """The sequence has one block in each group."""
    first, *further = ([sequence * num_groups + group] for group in range(num_groups))
    return Chunk(span.start, len(span), first, tuple(further))


def _differences(
    own: OwnPass, paged: _PagedPass, tokens: list[int], near: dict[str, Expected], far: range
) -> Iterator[str]:
    """Lazily, since each pass reads all the weights."""
    count, half = len(tokens), len(tokens) // 2
    short = range(min(count, 3))
    cold = _Case("on a cold prompt", range(count), 0, near)
    yield from paged.step(tokens, [cold, _Case("beside another sequence", short, 1, near)])
    yield from paged.step(
        tokens, [_Case("from a cached prefix", range(half, count), 1, near)], half
    )
    if far.stop > count:
        text = tokens[: len(far)]
        where = f"at positions up to {far.stop:,}"
        last = _Case(where, range(len(text)), 0, own(text, far.start), far.start)
        yield from paged.step(tokens, [last, _Case(f"beside a sequence {where}", short, 1, near)])


def _remedy(case: _Case) -> str:
    if "positions" in case.situation:
        return "a lower --max-model-len and --max-num-batched-tokens may keep clear of that"
    return "use another model"
