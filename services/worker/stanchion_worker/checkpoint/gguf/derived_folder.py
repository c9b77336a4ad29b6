"""Keeps the folders that are made from GGUF files, one for each version of a file and of our code.

They lie in the hub's cache or, where that cannot be written, among the temporary files.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from stanchion_shared.errors import StartupError
from stanchion_shared.process.children import PYTHON_MODULE, describe_exit
from stanchion_worker.checkpoint.gguf.parts import INDEX, all_parts, stamps
from stanchion_worker.machine_records import records_folder

EXIT_REFUSED, EXIT_CANNOT_WRITE = 3, 4

_KEPT_S = 7 * 86_400  # since its last use. A folder is read only while a model loads


def derive(first_part: Path) -> Path:
    first_part = first_part.absolute()  # not resolved: in the hub's cache only links have names
    name = _folder_name(first_part)
    with contextlib.suppress(OSError):
        return _find_or_make(records_folder("gguf") / name, first_part)
    try:
        return _find_or_make(_temporary_root() / name, first_part)
    except OSError as error:
        raise StartupError(
            f"Cannot write the tokenizer of {first_part} to the hub's cache or to a temporary "
            f"folder: {error.strerror}; set TMPDIR to a folder with 100 MB free"
        ) from None


def is_derived(folder: Path) -> bool:
    return (folder / INDEX).exists()


def source_parts(folder: Path) -> list[Path]:
    """Raises if they are no longer the files that the folder describes."""
    index = json.loads((folder / INDEX).read_bytes())
    if stamps(first_part := Path(index["path"])) != index["stamps"]:
        raise StartupError(f"{first_part} changed while it was being loaded; start again")
    return all_parts(first_part)


@contextlib.contextmanager
def errors_naming_source(folder: Path) -> Iterator[None]:
    """The user knows the GGUF file, and neither this folder nor the files in it."""
    try:
        yield
    except StartupError as error:
        if not is_derived(folder):
            raise
        source = json.loads((folder / INDEX).read_bytes())["path"]
        message = str(error).replace(f"{folder}/", "").replace(str(folder), source)
        message = re.sub(r"\bconfig\.json", lambda _: f"the metadata of {source}", message)
        raise StartupError(message) from None


def _folder_name(first_part: Path) -> str:
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    libraries = [metadata.version(name) for name in ("stanchion", "gguf", "tokenizers")]
    key = str(first_part), stamps(first_part), code, libraries
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _temporary_root() -> Path:
    root = Path(tempfile.gettempdir(), f"stanchion-gguf-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        return Path(tempfile.mkdtemp(prefix="stanchion-gguf-"))  # another user could fill that one
    return root


def _find_or_make(folder: Path, first_part: Path) -> Path:
    if not _is_whole(folder):
        with (folder.parent / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # workers and ranks start together, and one converts
            if not _is_whole(folder):
                _remove_unused(folder.parent)
                _make(folder, first_part)
    with contextlib.suppress(OSError):  # a read-only cache may hold it already
        os.utime(folder)
    return folder


def _is_whole(folder: Path) -> bool:
    """Whatever cleans a temporary folder removes old files one by one."""
    try:
        return all((folder / name).exists() for name in json.loads((folder / "files").read_bytes()))
    except (OSError, ValueError):
        return False


def _make(folder: Path, first_part: Path) -> None:
    # Unique, since hosts that share a cache do not always share its locks.
    draft = folder.with_name(f"draft-{os.urandom(8).hex()}")
    draft.mkdir()
    try:
        _run_conversion(first_part, draft)
        names = [path.name for path in draft.iterdir()]
        (draft / "files").write_text(json.dumps(names))
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _run_conversion(first_part: Path, folder: Path) -> None:
    command = [*PYTHON_MODULE, f"{__package__}.conversion", str(first_part), str(folder)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=False)
    reason = os.fsdecode(result.stdout).strip()
    if result.returncode == EXIT_CANNOT_WRITE:
        raise OSError(None, reason)
    if result.returncode == EXIT_REFUSED:
        raise StartupError(reason)
    if result.returncode:
        raise StartupError(
            f"The process that reads {first_part} {describe_exit(result.returncode)}; "
            "check the file against its publisher's checksum, and the free memory"
        )


def _remove_unused(root: Path) -> None:
    for path in root.iterdir():
        if path.is_dir() and time.time() - path.stat().st_mtime > _KEPT_S:
            shutil.rmtree(path, ignore_errors=True)
