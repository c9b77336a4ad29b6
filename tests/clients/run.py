"""Starts a server, and runs this folder's tests against it with another environment's Python.

python -m tests.clients.run PYTHON [PYTEST ARGUMENTS]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.stack import Stack


def main(python, *arguments):
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.serve()
        command = [python, "-m", "pytest", Path(__file__).parent, *arguments]
        return subprocess.call(command, env=os.environ | {"BASE_URL": f"{stack.url}/v1"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
