import math

import pytest

from stanchion_shared.errors import StartupError
from stanchion_worker.weights.json_files import read_as


@pytest.mark.parametrize("written", ["Infinity", '{"__float__": "Infinity"}'])
def test_infinity_is_read_in_both_of_transformers_spellings(tmp_path, written):
    (path := tmp_path / "config.json").write_text(f'{{"limits": [0, {written}]}}')
    assert read_as(path, dict[str, tuple[float, float]]) == {"limits": (0, math.inf)}


@pytest.mark.parametrize("written", ['{"a": {"__float__": "much"}}', '{"a": "1"}', "[1]", "{"])
def test_a_file_of_another_form_is_named(tmp_path, written):
    (path := tmp_path / "config.json").write_text(written)
    with pytest.raises(StartupError, match=r"cannot read .*config\.json"):
        read_as(path, dict[str, float], prepare=dict.copy)
