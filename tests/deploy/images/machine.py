"""This machine's settings for pip, apt and certificates, in the forms that a container takes."""

import ast
import os
import re
import sys
from pathlib import Path

from tests.deploy.programs import run

_PASSED_ON = re.compile(r"HF_(HUB_(?!CACHE)\w+|ENDPOINT)|SSL_CERT_\w+|\w+_CA_BUNDLE|(?i:\w+_proxy)")


def variables():
    """What a container needs to download a model."""
    return {name: value for name, value in os.environ.items() if _PASSED_ON.fullmatch(name)}


def pip_conf():
    lines = run(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = {}
    for section in ("global.", "install.", ":env:."):  # each overrides the one before
        for line in lines:
            if line.startswith(section):
                name, _, value = line.removeprefix(section).partition("=")
                settings[name] = " ".join(ast.literal_eval(value).split())
    settings.pop("cache-dir", None)
    return "[global]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items())


def named_paths(*texts):
    """The files and folders that settings name, to be mounted where they are."""
    paths = set()
    for word in " ".join(texts).split():
        path = Path(word.removeprefix("file://"))
        if path.is_absolute() and path.exists():
            # An index's pages link to files beside its folder.
            paths.add(path.parent if path.name == "simple" else path)
    return sorted(path for path in paths if paths.isdisjoint(path.parents))


def apt_options():
    """For mmdebstrap, which leaves them in the base."""
    lines = run("apt-config", "dump", "Acquire").splitlines()
    return [f"--aptopt={line}" for line in lines if re.match(r"Acquire::(http|Check-)", line)]


def debian_mirror(release):
    """A list of one, or of none if this machine does not install from that release."""
    query = "indextargets", "--no-release-info", "--format", "$(REPO_URI)", f"Release: {release}"
    return run("apt-get", *query).split()[:1]
