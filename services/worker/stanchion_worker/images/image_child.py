"""The process in which users' files are decoded, so that a crash or a hang costs only one."""

import os
import socket
from pathlib import Path
from typing import NoReturn

import msgspec

from stanchion_shared.errors import RequestError
from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.framing import frame, read_frame
from stanchion_shared.process.heap import release_free_memory
from stanchion_shared.process.imports import hidden
from stanchion_shared.telemetry.logs import configure_logging
from stanchion_worker.images.image_jobs import Ready, Rejected, Setup
from stanchion_worker.images.photos import decode_photo
from stanchion_worker.settings import WorkerSettings


def _serve(connection: socket.socket) -> None:
    incoming = connection.makefile("rb")
    if not (body := read_frame(incoming)):
        return
    setup = msgspec.msgpack.decode(body, type=Setup)
    settings = WorkerSettings.model_validate_json(setup.settings_json)
    configure_logging(settings, "images")
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that it finds no torch
    from stanchion_worker.images.preprocessor import Preprocessor

    preprocessor = Preprocessor(Path(setup.folder), settings.mm_processor_kwargs)
    connection.sendall(frame(Ready()))
    while body := read_frame(incoming):
        try:
            data = msgspec.msgpack.decode(body, type=bytes)
            reply = frame(preprocessor.prepare(decode_photo(data, settings.max_image_pixels)))
        except RequestError as error:
            reply = frame(Rejected(error.problem))
        connection.sendall(reply)
        release_free_memory()


def main() -> NoReturn:
    with hidden(["torch"]):  # which transformers would import for nothing
        _serve(link_to_parent())
    os._exit(0)


if __name__ == "__main__":
    main()
