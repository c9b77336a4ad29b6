import os
import shutil
from pathlib import Path

import pytest

from tests.deploy.images.buildah import Buildah

BUILT = pytest.StashKey()


@pytest.fixture(scope="session")
def buildah(request, tmp_path_factory):
    """Its layers are deleted at the end, unless IMAGE_STORAGE names a folder for them."""
    if os.getuid() or not all(map(shutil.which, ["buildah", "mmdebstrap"])):
        pytest.exit("Install buildah and mmdebstrap, and run this as root.", 1)
    scratch = tmp_path_factory.mktemp("images")
    buildah = Buildah(Path(os.getenv("IMAGE_STORAGE", scratch / "storage")).absolute(), scratch)
    request.config.stash[BUILT] = buildah.built
    try:
        buildah.prepare()
        yield buildah
    finally:
        if "IMAGE_STORAGE" not in os.environ:
            buildah("rm", "--all")
            buildah("rmi", "--all", "--force")


def pytest_terminal_summary(terminalreporter, config):
    for target, (size, seconds) in config.stash.get(BUILT, {}).items():
        terminalreporter.line(f"{target:12} {size / 1e6:6,.0f} MB, built in {seconds:.0f} s")
