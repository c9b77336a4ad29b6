"""The output file of `stanchion batch`, which is also its record of what is done."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from stanchion.offline.provenance import Provenance
from stanchion_gateway.batches.lines import ID_PREFIX, CustomId
from stanchion_shared.errors import StartupError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class _Response(msgspec.Struct):
    status_code: int
    body: msgspec.Raw


class _Result(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=f"^{ID_PREFIX}")]
    response: _Response | None
    custom_id: CustomId | None = None


@contextmanager
def open_journal(path: Path, provenance: Provenance) -> Iterator[tuple[BinaryIO, set[str]]]:
    """Gives the file to append to, and the ids of the answers that it already has.

    Failures and a half-written last line are taken out, so that those requests run again.
    """
    with ExitStack() as stack:
        if path.exists() and not path.is_file():  # a pipe or a terminal has no past
            yield stack.enter_context(path.open("wb")), set()
            return
        path = path.resolve()
        file: BinaryIO = stack.enter_context(path.open("a+b"))
        _lock(file, path)
        done_ids, num_bytes = set(), 0
        for result, body, text in _answers(file, path):
            provenance.check(result.id, result.custom_id, body)
            done_ids.add(result.id)
            num_bytes += len(text)
        if num_bytes != file.tell():
            file = stack.enter_context(_keep_answers(file, path))
        yield file, done_ids
        os.fsync(file.fileno())


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartupError(f"Another `stanchion batch` is writing {path}") from None


def _answers(file: BinaryIO, path: Path) -> Iterator[tuple[_Result, msgspec.Raw, bytes]]:
    file.seek(0)
    for number, text in enumerate(file, 1):
        is_torn = not text.endswith(b"\n") and _LINE_START.startswith(text[: len(_LINE_START)])
        if is_torn or text.isspace():
            continue
        try:
            result = msgspec.json.decode(text, type=_Result)
        except (msgspec.DecodeError, UnicodeError):
            raise StartupError(
                f"Line {number} of {path} is not a batch result, so the file is left alone; "
                "choose another output file"
            ) from None
        if result.response and result.response.status_code == 200:
            yield result, result.response.body, text.rstrip() + b"\n"


def _keep_answers(old: BinaryIO, path: Path) -> BinaryIO:
    """Replaces the file in one step, so that an interruption here loses nothing."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    new, new_path = os.fdopen(descriptor, "wb"), Path(name)
    try:
        _lock(new, path)
        new.writelines(text for *_, text in _answers(old, path))
        new.flush()
        os.fsync(descriptor)
        shutil.copymode(path, new_path)
        new_path.replace(path)
    except BaseException:
        new_path.unlink(missing_ok=True)
        new.close()
        raise
    return new
