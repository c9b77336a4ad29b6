"""Public data sets, which are kept in a folder `shared` beside the checkout."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "data"


def require(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"../shared/data/{name} is not there")
    return FOLDER / name
