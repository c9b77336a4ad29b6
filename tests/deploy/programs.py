"""Runs the outside programs that `make test-deploy` installs."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


class ProgramError(Exception):
    pass


def run(*command, timeout_s=240, cwd=ROOT, env=None):
    """Returns its output."""
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=timeout_s, cwd=cwd, env=env
    )
    if result.returncode:
        raise ProgramError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout
