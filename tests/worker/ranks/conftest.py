from functools import cache

import pytest

from tests.worker.ranks.every_family import WRITERS


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda name: WRITERS[name](tmp_path_factory.mktemp("family")))
