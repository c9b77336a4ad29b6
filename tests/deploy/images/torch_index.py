"""The pinned releases, and an index whose torch is nothing but a description of some build."""

import re
from zipfile import ZipFile

from tests.deploy.programs import ROOT

PINS = dict(re.findall(r"^([\w-]+)==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def write_index(folder, build, cuda=None, triton=None):
    """Returns its URL. `build` must sort after `cpu`, or pip may prefer a real wheel."""
    version = f"{PINS['torch']}+{build}"
    name, info = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
    (page := folder / "simple/torch").mkdir(parents=True)
    (page / "index.html").write_text(f'<!DOCTYPE html><a href="{name}">{name}</a>')
    with ZipFile(page / name, "w") as wheel:
        wheel.writestr("torch/version.py", f"cuda = {cuda!r}")
        wheel.writestr(
            f"{info}/METADATA", metadata + (f"Requires-Dist: triton=={triton}\n" if triton else "")
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return page.parent.as_uri()
