"""Writes blocks.gguf: a matrix in each of ggml's types, by the function that llama-quantize calls.

    python -m tests.worker.weights.gguf_fixtures.quantise_blocks PATH/TO/libggml-base.so

The committed file is of llama.cpp as in llama-cpp-python 0.3.38.
"""

import ctypes
import sys

import gguf
import numpy as np

from stanchion_worker.weights.gguf.blocks import BLOCK_TYPES
from stanchion_worker.weights.gguf.widening import RARE_TYPES
from tests.worker.weights.gguf_fixtures.archives import BLOCKS, GgufFile

_ROWS, _WIDTH = 3, 768


def main(library):
    quantise = ctypes.CDLL(library).ggml_quantize_chunk
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    quantise.argtypes = [ctypes.c_int, pointer, pointer, number, number, number, pointer]
    weights = (np.random.default_rng(0).standard_t(5, (_ROWS, _WIDTH)) / 30).astype(np.float32)
    importance, file = np.ones(_WIDTH, np.float32), GgufFile({"general.architecture": "llama"}, {})
    file.tensors["F32"] = weights, gguf.GGMLQuantizationType.F32
    for kind in (*BLOCK_TYPES, *RARE_TYPES):
        blocks = np.zeros(gguf.quant_shape_to_byte_shape(weights.shape, kind), np.uint8)
        addresses = weights.ctypes.data, blocks.ctypes.data
        quantise(kind.value, *addresses, 0, _ROWS, _WIDTH, importance.ctypes.data)
        file.tensors[kind.name] = blocks, kind
    file.write(BLOCKS)


if __name__ == "__main__":
    main(sys.argv[1])
