"""The output file of `stanchion batch`, which is also its record of what is done."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from stanchion_gateway.batches.lines import ID_PREFIX
from stanchion_shared.errors import StartupError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class _Response(msgspec.Struct):
    status_code: int
    body: msgspec.Raw


class _Body(msgspec.Struct):
    model: str


class _Result(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=f"^{ID_PREFIX}")]
    response: _Response | None


@contextmanager
def open_journal(
    path: Path, wanted_ids: set[str], model: str | None
) -> Iterator[tuple[BinaryIO, set[str]]]:
    """Gives the file to append to, and the ids of the answers that it already has.

    Failures and a half-written last line are taken out, so that those requests run again.
    With a `model`, the answers must be that model's.
    """
    with ExitStack() as stack:
        if path.exists() and not path.is_file():  # a pipe or a terminal has no past
            yield stack.enter_context(path.open("wb")), set()
            return
        path = path.resolve()
        file: BinaryIO = stack.enter_context(path.open("a+b"))
        _lock(file, path)
        done_ids, num_bytes = set(), 0
        for result_id, body, text in _answers(file, path):
            if result_id not in wanted_ids:
                raise StartupError(
                    f"{path} holds answers to requests that the input lacks or has changed; "
                    "remove it, or choose another output file"
                )
            if model and (author := _model_of(body)) not in (None, model):
                raise StartupError(
                    f"{path} holds answers from {author}, not {model}; choose another output "
                    "file, or if they are one model, give that name as --served-model-name"
                )
            done_ids.add(result_id)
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


def _model_of(body: msgspec.Raw) -> str | None:
    with suppress(msgspec.ValidationError):
        return msgspec.json.decode(body, type=_Body).model
    return None


def _answers(file: BinaryIO, path: Path) -> Iterator[tuple[str, msgspec.Raw, bytes]]:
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
            yield result.id, result.response.body, text.rstrip() + b"\n"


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
