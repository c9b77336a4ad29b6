"""A real file system of a few megabytes, in a mount namespace that needs no privileges."""

import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import pytest


@contextmanager
def small_disk(path, num_bytes):
    """Only a command that is run behind `prefix` finds it at `path`."""
    path.mkdir()
    script = f'mount -t tmpfs -o size={num_bytes} none "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no user namespaces")
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield SimpleNamespace(path=path, prefix=enter)
