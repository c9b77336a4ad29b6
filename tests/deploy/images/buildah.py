"""Builds the Dockerfile's targets and runs them, with no daemon and no registry.

Isolation is a chroot, so a container has its own files and user but this machine's network.
"""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.deploy.images import machine
from tests.deploy.programs import ROOT, run
from tests.harness.servers import free_port, wait_until

DEBIAN = "bookworm"
BASE = "localhost/python"
BUILD_TIMEOUT_S = 3000
# Set them, even to nothing, where PyTorch's indexes are out of reach.
INDEX_ARGUMENTS = "TORCH_INDEX_URL", "CUDA_TORCH_INDEX_URL"


def flags(name, values):
    return [word for value in values for word in (name, str(value))]


def assignments(mapping):
    return [f"{name}={value}" for name, value in mapping.items()]


def read_only(paths):
    return [f"{path}:{path}:ro" for path in paths]


class Buildah:
    def __init__(self, storage, scratch):
        self.command = ["buildah", "--root", str(storage), "--runroot", str(scratch / "run")]
        self.scratch = scratch
        self.built = {}  # a target's size in bytes and its build's seconds

    def __call__(self, *arguments):
        return run(*self.command, *arguments, timeout_s=BUILD_TIMEOUT_S).strip()

    def prepare(self):
        """Exports the commit, and makes a base like Python's slim image from Debian's packages."""
        (self.scratch / "pip.conf").write_text(machine.pip_conf())
        (self.scratch / "context").mkdir()
        archive = self.scratch / "context.tar"
        run("git", "archive", "--output", archive, os.getenv("IMAGE_COMMIT", "HEAD"), cwd=ROOT)
        run("tar", "--extract", "--file", archive, cwd=self.scratch / "context")
        if BASE in self("images", "--format", "{{.Name}}").split():
            return
        archive = self.scratch / "base.tar"
        run(
            *("mmdebstrap", "--variant=minbase", *machine.apt_options()),
            "--include=ca-certificates,python3-dev,python3-venv",
            *(DEBIAN, archive, *machine.debian_mirror(DEBIAN)),
            timeout_s=BUILD_TIMEOUT_S,
        )
        container = self("from", "scratch")
        self("add", container, archive, "/")
        self("config", "--env", "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", container)
        self("commit", "--rm", container, BASE)
        archive.unlink()

    def build_folder(self, context, name, *options, **arguments):
        """Returns the image's name."""
        arguments = {
            "PYTHON_IMAGE": BASE,
            **{each: os.environ[each] for each in INDEX_ARGUMENTS if each in os.environ},
            **arguments,
        }
        pip_conf = self.scratch / "pip.conf"
        paths = machine.named_paths(pip_conf.read_text(), *map(str, arguments.values()))
        self(
            *("build", "--isolation", "chroot", "--format", "docker", "--layers", "--pull-never"),
            *flags("--volume", [f"{pip_conf}:/etc/pip.conf:ro", *read_only(paths)]),
            *flags("--build-arg", assignments(arguments)),
            "--force-rm",  # or a build that fails leaves its container mounted
            *(*options, "--tag", f"localhost/{name}", context),
        )
        return f"localhost/{name}"

    def build(self, target, **arguments):
        started_at = time.monotonic()
        context, name = self.scratch / "context", f"stanchion-{target}"
        image = self.build_folder(context, name, "--target", target, **arguments)
        manifest = json.loads(json.loads(self("inspect", "--type", "image", image))["Manifest"])
        size = sum(layer["size"] for layer in manifest["layers"])
        self.built[target] = size, time.monotonic() - started_at
        return image

    @contextmanager
    def container(self, image, volumes=(), **env):
        container = Container(self, image, volumes, env)
        try:
            yield container
        finally:
            container.remove()


class Container:
    """Its commands run as the image's user, and listen on loopback only."""

    def __init__(self, buildah, image, volumes, env):
        self._buildah = buildah
        self._name = buildah("from", "--pull-never", image)
        self._config = json.loads(buildah("inspect", self._name))["OCIv1"]["config"]
        self._log = buildah.scratch / f"{self._name}.log"
        self._process = None
        passed_on = machine.variables()
        env = passed_on | {"STANCHION_HOST": "127.0.0.1", "STANCHION_PROBE_PORT": free_port()} | env
        volumes = [*read_only(machine.named_paths(*passed_on.values())), *volumes]
        self._run = [
            *(*buildah.command, "run", "--isolation", "chroot"),
            *(*flags("--env", assignments(env)), *flags("--volume", volumes), self._name, "--"),
        ]

    def execute(self, *command):
        """As `docker exec`. Returns its output."""
        return run(*self._run, *command).strip()

    def python(self, source):
        return self.execute("python", "-c", source)

    def packages(self):
        listing = json.loads(self.execute("pip", "list", "--format", "json"))
        return {each["name"].lower().replace("_", "-"): each["version"] for each in listing}

    def start(self, *arguments):
        """As `docker run`: without arguments, the image's own command."""
        command = [*self._config["Entrypoint"], *map(str, arguments or self._config["Cmd"])]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*self._run, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def is_healthy(self):
        return subprocess.run([*self._run, "healthcheck"], capture_output=True).returncode == 0

    def wait_until_healthy(self):
        def is_up():
            assert self._process.poll() is None, f"{self._name} exited"
            return self.is_healthy()

        wait_until(is_up, self._name, 600)

    def wait(self):
        """Returns the exit status."""
        return self._process.wait(240)

    def stop(self):
        """As `docker stop`, which signals the first process alone. Returns the exit status."""
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        next(
            each for each in descendants if not each.cmdline()[0].startswith("buildah")
        ).terminate()
        return self.wait()

    def written_folders(self):
        """The folders at the root under which the image's user owns anything."""
        root = self._buildah("mount", self._name)
        paths = run("find", root, "-uid", "10001", "-printf", "%P\n").splitlines()
        return {Path(path).parts[0] for path in paths}

    def remove(self):
        if self._process:
            if self._process.poll() is None:
                self.stop()
            print(self.log)  # pytest shows it if the test failed
        self._buildah("rm", self._name)
