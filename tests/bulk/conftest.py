import pytest

from tests.harness.stack import Stack


@pytest.fixture(scope="module")
def keyed_server(tmp_path_factory):
    """Bulk work keeps its queue full, and waits there for longer than the queue timeout."""
    env = {"STANCHION_BACKEND": "null", "STANCHION_API_KEY": "none,other"}
    with Stack(tmp_path_factory.mktemp("batches"), env=env) as stack:
        stack.serve(
            *("--max-file-bytes", 300_000, "--max-batch-lines", 200, "--batch-window", 16),
            *("--max-queued-tokens", 256, "--max-num-seqs", 4, "--queue-timeout", 1),
        )
        yield stack
