"""Prints what `make pin` holds still: our torch, and the Triton that its CUDA build requires.

The development environment may have torch's CPU build, which accepts any Triton. The tests would
then run another than the CUDA image ships.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


def cuda_requirements(release: str) -> list[str]:
    command = [
        *(sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report", "-"),
        *("--no-deps", "--ignore-installed", "--only-binary", ":all:"),
        # pip takes another platform only with a target, to which a dry run writes nothing.
        *("--platform", "manylinux_2_28_x86_64", "--target", "build/pin/unused"),
        f"torch==={release}",  # == would prefer a +cpu build
    ]
    [torch] = json.loads(subprocess.check_output(command))["install"]
    return list(torch["metadata"]["requires_dist"])


def main() -> None:
    [release] = re.findall(r"^torch==(.+)$", CONSTRAINTS.read_text(), re.MULTILINE)
    tritons = [each for each in cuda_requirements(release) if re.match(r"triton[ =~<>]", each)]
    if not tritons:
        sys.exit(f"torch {release} requires no Triton; is pip's index a mirror of PyPI?")
    print(f"torch=={release}", *tritons, sep="\n")


if __name__ == "__main__":
    main()
