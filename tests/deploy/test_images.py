"""The torch-free images' install steps, run in a clean environment from the same files."""

import os
import re
import shutil
import subprocess

import pytest

from tests.deploy.programs import ROOT, ProgramError, run
from tests.harness.collector import Collector
from tests.harness.fleet import open_fleet
from tests.harness.servers import free_port, wait_until

DOCKERFILE = (ROOT / "Dockerfile").read_text()
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def build(target, folder):
    """Follows the target's build stage, and returns the `bin` of its environment."""
    context, venv = folder / "src", folder / "venv"
    context.mkdir()
    for name in re.findall(r"^!(.*)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, context / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, context)
    stage = DOCKERFILE.partition(f" AS build-{target}\n")[2].partition("\nFROM ")[0]
    for step in re.findall(r"^RUN (.*)$", stage, re.MULTILINE):
        run("sh", "-c", step.replace("/opt/stanchion", str(venv)), cwd=context, env=CLEAN)
    shutil.rmtree(context)
    return venv / "bin"


@pytest.mark.parametrize("target", ["gateway", "scheduler"])
def test_the_image_has_no_torch_and_serves_in_a_fleet(tmp_path, target):
    programs = build(target, tmp_path)
    installed = run(programs / "pip", "list", "--format", "freeze", env=CLEAN)
    assert not re.search(r"^(torch|transformers|xgrammar)==", installed, re.MULTILINE)
    with pytest.raises(ProgramError, match="`stanchion worker` needs xgrammar"):
        run(programs / "stanchion", "worker", "model", env=CLEAN, cwd=tmp_path)

    with Collector() as collector, open_fleet(tmp_path) as fleet:
        for command in {"gateway", "scheduler", "worker"} - {target}:
            fleet.launch(command)
        ports = {"STANCHION_PORT": str(fleet.port), "STANCHION_PROBE_PORT": str(free_port())}
        env = CLEAN | fleet.env | collector.env | ports  # so that it loads the exporter too
        with subprocess.Popen([programs / "stanchion", target], env=env, cwd=tmp_path) as image:
            try:
                wait_until(lambda: image.poll() is not None or is_healthy(fleet), "the fleet")
                messages = [{"role": "user", "content": "Hello"}]
                reply = fleet.client.chat.completions.create(
                    model=fleet.model, messages=messages, max_tokens=3
                )
                assert reply.usage.completion_tokens == 3
                assert "<script>" in fleet.get("/").text
            finally:
                image.terminate()
        assert image.returncode == 0


def is_healthy(fleet):
    return (response := fleet.get("/health")) and response.is_success
