import struct

import gguf
import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.checkpoint.gguf.header import folder_header, read_header, write_index
from tests.worker.checkpoint.gguf.tiny_gguf import write_gguf


@pytest.fixture
def file(tmp_path):
    return write_gguf(tmp_path / "mine.gguf", {"a.scales": [0.5, 2.0], "a.flags": [True]})[0]


@pytest.fixture
def parts(tmp_path):
    return write_gguf(tmp_path / "split.gguf", split_max_tensors=4)


def content(info):
    return info.path.read_bytes()[info.offset :][: info.num_bytes]


def test_it_reads_what_the_packages_own_reader_does(file):
    header, reader = read_header(file), gguf.GGUFReader(file)
    fields = {key: x.contents() for key, x in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == fields
    assert [(name, x.type, x.shape, content(x)) for name, x in header.tensors.items()] == [
        (x.name, x.tensor_type, tuple(x.shape[::-1]), x.data.tobytes()) for x in reader.tensors
    ]


def test_the_parts_of_a_split_file_hold_the_whole_ones_tensors(file, parts):
    whole, split = read_header(file).tensors, read_header(parts[0]).tensors
    assert {info.path for info in split.values()} == set(parts)
    assert {k: content(x) for k, x in split.items()} == {k: content(x) for k, x in whole.items()}


def test_the_index_has_all_but_the_vocabulary(file, tmp_path):
    write_index(header := read_header(file), tmp_path)
    indexed = folder_header(tmp_path)
    assert (indexed.path, indexed.tensors) == (file, header.tensors)
    assert indexed.metadata.items() < header.metadata.items()
    assert "a.scales" in indexed.metadata
    assert "tokenizer.ggml.tokens" not in indexed.metadata


def test_a_file_that_is_cut_anywhere_is_refused(file):
    data, start = file.read_bytes(), read_header(file).tensors["token_embd.weight"].offset
    for length in [*range(4, 40), *range(40, start - 32, 61)]:
        file.write_bytes(data[:length])
        with pytest.raises(StartupError, match=f"{file} ends inside its header"):
            read_header(file)
    for length, tensor in ((start, "token_embd"), (len(data) - 1, "output_norm")):
        file.write_bytes(data[:length])
        with pytest.raises(StartupError, match=f"{file} is truncated: .* {tensor}.weight ends"):
            read_header(file)


def test_a_damaged_byte_of_the_header_never_crashes_the_reader(file):
    data, refusals = file.read_bytes(), []
    tensors = data.index(b"token_embd.weight")
    for position in [*range(120), *range(tensors - 8, tensors + 50)]:
        file.write_bytes(data[:position] + b"\xff" + data[position + 1 :])
        try:
            read_header(file)
        except StartupError as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert all(str(file) in each for each in refusals)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"\n<!doctype html>", "is a web page"),
        (b"tjgg\3\0\0\0", "is in the GGML format"),
        (b"GGUF\1\0\0\0", "is of GGUF version 1"),
        (b"PK\3\4", "is not a GGUF file"),
    ],
)
def test_a_file_of_another_kind_is_named_for_what_it_is(file, data, problem):
    file.write_bytes(data)
    with pytest.raises(StartupError, match=f"{file} {problem}"):
        read_header(file)


def test_a_big_endian_file_is_refused(file):
    write_gguf(file, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(StartupError, match=f"{file} is big-endian"):
        read_header(file)


@pytest.mark.parametrize(
    ("kind", "problem"),
    [
        (139, "tensor output_norm.weight of .* unknown type 139"),
        (12, "output_norm.weight has rows"),
    ],
)
def test_a_tensor_of_an_impossible_type_is_named(file, kind, problem):
    entry = b"output_norm.weight" + struct.pack("<IQ", 1, 64)
    file.write_bytes(file.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", kind)))
    with pytest.raises(StartupError, match=problem):
        read_header(file)


@pytest.mark.parametrize("number", range(3))
def test_a_missing_part_is_named(parts, number):
    parts[number].unlink()
    with pytest.raises(StartupError, match=f"{parts[number]} is missing"):
        read_header(parts[0])


def test_a_renamed_part_is_told_its_name(parts, tmp_path):
    alone = parts[1].rename(tmp_path / "alone.gguf")
    with pytest.raises(StartupError, match=f"{alone} is part 2 of 3; name it NAME-00002-of-00003"):
        read_header(alone)


def test_parts_of_different_splits_are_refused(parts, tmp_path):
    write_gguf(tmp_path / "other.gguf", split_max_tensors=5)[2].replace(parts[2])
    with pytest.raises(StartupError, match="hold 9 tensors and not 11"):
        read_header(parts[0])
