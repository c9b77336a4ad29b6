"""Fails the Ascend image's build if torch-npu could not work on its base.

It runs under with-cann, as the image's user. A build has no driver, so torch-npu is not imported.
"""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# By the release notes of torch-npu 2.13 and 2.14, which are made for 9.2.
OLDEST_CANN = (8, 5)
# What torch-npu is linked to.
LIBRARIES = "libascendcl.so", "libhccl.so"
# What CANN's compiler imports. scipy.linalg also fails if it was built for another numpy.
MODULES = "attr", "cffi", "decorator", "psutil", "scipy.linalg", "sympy", "yaml"


def cann_release() -> tuple[int, int] | None:
    home = Path(os.environ.get("ASCEND_HOME_PATH", "/usr/local/Ascend/ascend-toolkit/latest"))
    for record in home.glob("*/ascend_toolkit_install.info"):
        if found := re.search(r"^version=(\d+)\.(\d+)", record.read_text(), re.MULTILINE):
            return int(found[1]), int(found[2])
    return None


def problems() -> Iterator[str]:
    release = cann_release()
    if release is None:
        print("check_cann: CANN does not say which release it is", file=sys.stderr)
    elif release < OLDEST_CANN:
        yield "it has CANN {}.{}, and torch-npu needs {}.{} or newer".format(*release, *OLDEST_CANN)
    folders = os.environ["LD_LIBRARY_PATH"].split(":")
    for library in LIBRARIES:
        if not any(os.access(Path(folder, library), os.R_OK) for folder in folders):
            yield f"it has no {library} that user {os.getuid()} can read"
    for module in MODULES:
        try:
            importlib.import_module(module)
        except (ImportError, ValueError) as error:
            yield f"CANN needs {module}, which cannot be imported ({error})"


if __name__ == "__main__" and (found := list(problems())):
    sys.exit("check_cann: choose another CANN_IMAGE, since " + "; ".join(found))
