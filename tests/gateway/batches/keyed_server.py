"""A server for the tests of batches, with or without `stanchion batch`."""

from contextlib import contextmanager

from tests.harness.stack import Stack


@contextmanager
def keyed_server(folder):
    """Bulk work keeps its queue full, and waits there for longer than the queue timeout."""
    env = {"STANCHION_BACKEND": "null", "STANCHION_API_KEY": "none,other"}
    with Stack(folder, env=env) as stack:
        stack.serve(
            *("--max-file-bytes", 300_000, "--max-batch-lines", 200, "--batch-window", 16),
            *("--max-queued-tokens", 256, "--max-num-seqs", 4, "--queue-timeout", 1),
        )
        yield stack
