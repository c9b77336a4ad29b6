"""The programs in examples/, run as their reader would run them."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, **env):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout.splitlines()


def test_classify():
    rows = [line.split("\t") for line in run("classify.py")]
    assert [answer in ("yes", "no") for answer, _, _ in rows] == [True] * 4
    assert sum(int(cached.split()[0]) > 60 for _, cached, _ in rows) == 3


def test_extract():
    assert [line.startswith("Order(item=") for line in run("extract.py")] == [True] * 2


def test_batch_job(server):
    status, *answers = run("batch_job.py", OPENAI_BASE_URL=f"{server.url}/v1")
    assert status.startswith("completed")
    assert any(answer.startswith("capital") and "Paris" in answer for answer in answers)
