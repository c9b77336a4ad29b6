import pytest
import torch
from torch.nn import functional

from stanchion_worker import _kernels
from stanchion_worker.backends.cpu.direct_calls import attend_on_tensors

pytestmark = [
    pytest.mark.parametrize("instruction_set", _kernels.instruction_sets()),
    pytest.mark.parametrize("may_round", [False, True]),
]


def random_inputs(num_tokens, size):
    """Their rows lie apart, as those of one product do."""
    rows = torch.randn(num_tokens, 3, 2, size, generator=torch.Generator().manual_seed(size))
    return tuple(rows.permute(1, 2, 0, 3))


def attend(instruction_set, may_round, inputs, num_threads=1, budget=10**12, pause=pytest.fail):
    processor = _kernels.Processor(instruction_set, num_threads)
    return attend_on_tensors(processor, may_round, inputs, budget, pause)


@pytest.mark.parametrize(
    ("num_tokens", "size"), [(1, 64), (5, 7), (191, 16), (192, 72), (193, 64), (70, 256), (999, 64)]
)
def test_it_matches_torch_also_with_outliers(instruction_set, may_round, num_tokens, size):
    queries, keys, values = inputs = random_inputs(num_tokens, size)
    queries[:, ::3] *= 5
    queries[:, 1:2] = keys[:, 2:3] = values[:, :, 3] = 0
    keys[:, num_tokens // 2] *= 10
    values[:, :, 0] *= 1e4
    expected = functional.scaled_dot_product_attention(*(x.double() for x in inputs))
    errors = attend(instruction_set, may_round, inputs).transpose(0, 1) - expected
    largest = values.abs().amax(1, keepdim=True)
    # Rounding moves a score by about a part in 2^15 of the most that it could be.
    most = queries.norm(dim=2, keepdim=True) * keys.norm(dim=2).max() / size**0.5
    assert (errors.abs() <= largest * (1e-3 + most / 2**15 if may_round else 1e-5)).all()


def test_the_largest_sums_do_not_overflow(instruction_set, may_round):
    inputs = (torch.full((1, 400, 64), -3.0),) * 3
    assert (attend(instruction_set, may_round, inputs) + 3).abs().max() < 0.01


def test_threads_and_pauses_change_no_bit(instruction_set, may_round):
    inputs, pauses = random_inputs(300, 24), []
    paused = attend(instruction_set, may_round, inputs, 2, 1, lambda: pauses.append(1))
    assert paused.equal(attend(instruction_set, may_round, inputs))
    assert len(pauses) == 4
    with pytest.raises(IndexError):
        attend(instruction_set, may_round, inputs, 1, 1, [].pop)


@pytest.mark.parametrize("spoilt", range(3))
def test_what_is_not_a_number_shows(instruction_set, may_round, spoilt):
    inputs = random_inputs(200, 16)
    inputs[spoilt][0, 195, 2] = torch.nan
    result = attend(instruction_set, may_round, inputs)
    assert result[195, 0, 2].isnan()
    assert result[:, 1].isfinite().all()
