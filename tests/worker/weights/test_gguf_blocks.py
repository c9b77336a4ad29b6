import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import read_header
from stanchion_worker.weights.gguf.blocks import BLOCK_TYPES
from stanchion_worker.weights.gguf.stored import Halves, Stored
from stanchion_worker.weights.gguf.widening import RARE_TYPES
from stanchion_worker.weights.quantised import Quantised
from tests.worker.weights.gguf_fixtures.archives import BLOCKS, GgufFile

each_type = pytest.mark.parametrize("kind", [*BLOCK_TYPES, *RARE_TYPES], ids=lambda x: x.name)


def stored(name, path=BLOCKS):
    return Stored.in_file(name, read_header(path).tensors[name])


def written(tmp_path, data, kind):
    file = GgufFile({"general.architecture": "llama"}, {"x": (data, kind)})
    return stored("x", file.write(tmp_path / "x.gguf"))


@pytest.fixture(scope="module")
def reference():
    tensors = GgufFile.read(BLOCKS).dequantised().tensors
    return {name: torch.from_numpy(values) for name, (values, _) in tensors.items()}


@each_type
def test_blocks_of_llama_cpp_give_the_values_of_the_gguf_package(kind, reference):
    weight, expected = stored(kind.name).matrix(), reference[kind.name]
    assert isinstance(weight, Quantised)
    assert torch.cosine_similarity(expected, reference["F32"]).min() > 0.4
    assert weight.dequantised(torch.float32).equal(expected)
    rows, columns = torch.tensor([2, 0]), slice(200, 584)
    assert weight.part(rows, columns).dequantised(torch.float32).equal(expected[rows, columns])


@each_type
def test_random_bytes_give_the_values_of_the_gguf_package(kind, tmp_path):
    shape = gguf.quant_shape_to_byte_shape((64, 512), kind)
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    data[data == 255] = 254  # as a scale of MXFP4 or NVFP4 it is not a number
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, kind))
        values = written(tmp_path, data, kind).values()
    finite = expected.isfinite()
    assert finite.float().mean() > 0.9
    assert values[finite].equal(expected[finite])
    assert not values[~finite].isfinite().any()


@pytest.mark.parametrize("kind", sorted(BLOCK_TYPES - {Type.Q2_K, Type.Q3_K}), ids=lambda x: x.name)
def test_common_types_stay_within_three_percent_of_their_size(kind):
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    assert 1 <= stored(kind.name).matrix().bits / (8 * block_bytes / size) < 1.03


def test_codes_keep_no_page_of_the_file(tmp_path):
    path = Path(shutil.copy(BLOCKS, tmp_path))
    kept = [stored(kind.name, path).matrix().codes() for kind in (*BLOCK_TYPES, *RARE_TYPES)]
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert {codes.values.shape for codes in kept} == {(3, 768)}


@pytest.mark.parametrize("name", ["F32", "Q4_K", "Q6_K"])
def test_reordered_columns_can_be_divided_between_ranks(name, reference):
    order = torch.arange(768).view(3, 2, 128).transpose(0, 1).flatten()
    weight = stored(name).columns(order).matrix()
    for columns in slice(None), slice(384), slice(384, None):
        part = weight.part(slice(1, 3), columns).dequantised(torch.float32)
        assert part.equal(reference[name][1:, order][:, columns])


def test_halves_of_two_types_stay_quantised(reference):
    weight = Halves(stored("Q4_K").matrix(), stored("Q6_K").matrix())
    expected = torch.cat([reference["Q4_K"], reference["Q6_K"]])
    for rows, is_within_one in (slice(1, 3), True), (slice(3, 5), True), (slice(2, 4), False):
        assert isinstance(weight.part(rows), Quantised) == is_within_one
        assert weight.part(rows).dequantised(torch.float32).equal(expected[rows])


def test_a_type_without_a_reference_is_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match=r"tensor x of .*x\.gguf has the type Q8_K"):
        written(tmp_path, np.zeros((2, 292), np.uint8), Type.Q8_K)


def test_a_file_that_shrinks_after_its_header_was_read_is_named(tmp_path):
    tensor = written(tmp_path, np.zeros((2, 34), np.uint8), Type.Q8_0)
    tensor.info.path.write_bytes(b"GGUF")
    with pytest.raises(StartupError, match=r"Cannot read .*x\.gguf"):
        tensor.values()
