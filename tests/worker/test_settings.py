"""vLLM's names for quantisation are taken, from flags and from the offline API alike."""

import pytest

from stanchion import flags
from stanchion.settings import ServeSettings
from stanchion_shared.errors import StartupError


def options_of(tmp_path, **given):
    return flags.read_settings(ServeSettings, {"model": "m", **given}).runner_options(tmp_path)


@pytest.mark.parametrize("name", ["int8", "int4", "awq_marlin", "compressed-tensors", "gguf"])
def test_a_quantization_reaches_the_runner_by_its_name(tmp_path, name):
    assert options_of(tmp_path, quantization=name).quantization == name


def test_an_unknown_quantization_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(StartupError, match=r"--quantization: .*'int4'.*'gptq'.*'bitsandbytes'"):
        options_of(tmp_path, quantization="bitsandbytes")


@pytest.mark.parametrize("name", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_every_spelling_of_fp8_gives_the_one_8_bit_cache(tmp_path, name):
    assert options_of(tmp_path, kv_cache_dtype=name).kv_cache_dtype == "fp8"
