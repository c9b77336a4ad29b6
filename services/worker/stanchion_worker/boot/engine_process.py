"""The process that holds the model and runs the step loop.

It is apart from the worker's bus connection so that heartbeats go on through a device call that
holds the GIL, and so that a crash here costs a restart and not the service.
"""

import contextlib
import gc
import importlib
import io
import logging
import os
import queue
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn, assert_never, get_args

import msgspec

from stanchion_shared.errors import Problem, RequestError, StartupError
from stanchion_shared.process.children import link_to_parent
from stanchion_shared.process.framing import frame, read_frame
from stanchion_shared.process.imports import collector_paused
from stanchion_shared.telemetry.logs import configure_logging
from stanchion_shared.vocabulary.xgrammar_import import import_xgrammar
from stanchion_shared.wire.adapters import Adapter
from stanchion_shared.wire.cards import Card, ModelAssets
from stanchion_shared.wire.messages import AttemptId
from stanchion_worker.boot.generator import load_model, with_device
from stanchion_worker.boot.lora_modules import open_library, refuse_modules
from stanchion_worker.boot.numa import with_worker_index
from stanchion_worker.boot.proposers import draft_limits, load_proposer, locate_draft
from stanchion_worker.boot.speech import is_speech, load_speech
from stanchion_worker.boot.vision import Vision
from stanchion_worker.checkpoint.overlay import errors_naming_originals
from stanchion_worker.checkpoint.served_folder import locate_served
from stanchion_worker.constraints.library import GrammarLibrary
from stanchion_worker.engine.adapter_library import AdapterLibrary
from stanchion_worker.engine.commands import (
    AdapterRead,
    Admit,
    Boot,
    Booted,
    BootFailed,
    Command,
    Drop,
    Event,
    GrammarFetched,
    GrammarWanted,
    MediaFetched,
    MediaWanted,
    PoolAnswer,
    PoolWanted,
    ReadAdapter,
    ResetCache,
    RunningAlone,
)
from stanchion_worker.engine.generation import Engine
from stanchion_worker.engine.media_encoding import AudioEncoding, ImageEncoding, MediaEncoding
from stanchion_worker.engine.media_queue import MediaQueue
from stanchion_worker.engine.paged_engine import PagedEngine
from stanchion_worker.engine.pooling import EncoderEngine
from stanchion_worker.models.pooling_model import is_pooling
from stanchion_worker.pool_claim import PoolClaim
from stanchion_worker.runner import BuiltinBackend, RunnerOptions
from stanchion_worker.settings import WorkerSettings

log = logging.getLogger("stanchion_worker.boot.engine_process")

_WAITING_REPORT_S = 0.25
_IDLE_S = 0.4  # before each warm-up, so that none falls between two requests of one client


class StepLoop:
    def __init__(self, connection: socket.socket, incoming: io.BufferedReader, boot: Boot) -> None:
        self._connection = connection
        self._incoming = incoming
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()  # None only wakes
        self._num_commands = 0
        self._warm_ups: list[Callable[[], None]] = []
        self._media: MediaQueue | None = None
        self._adapters: AdapterLibrary | None = None
        self._sending = threading.Lock()
        self._claim_pool = self._ask_for_pool if boot.claims_pool else None
        settings = WorkerSettings.model_validate_json(boot.settings_json)
        configure_logging(settings, "engine")
        folder = locate_served(settings)
        if settings.backend in get_args(BuiltinBackend):
            with collector_paused():
                importlib.import_module("stanchion_worker.backends.builtin")  # and so torch
            if settings.spread_workers:
                from stanchion_worker.ranks.collectives import claim_device

                claim_device(settings, settings.local_ranks[0])
        settings = with_worker_index(with_device(settings))
        self._engine: PagedEngine | EncoderEngine
        with errors_naming_originals(folder):
            if not is_speech(folder) and is_pooling(folder, settings):
                refuse_modules(settings, f"{settings.model} pools")
                if settings.drafting:
                    raise StartupError(
                        f"{settings.model} pools, and writes no tokens to guess; leave out "
                        "--speculative-config"
                    )
                from stanchion_worker.boot.pooling import load_pooler  # loads torch

                self._engine, card, assets = load_pooler(
                    *(settings, folder, boot.boot_id),
                    *(self._announce_suspect, self._announce_failure, self._wake),
                    self._claim_pool,
                )
            else:
                self._engine, card, assets = self._load_generator(settings, folder, boot.boot_id)
        gc.freeze()  # or every full collection would walk all that torch has imported
        self._send(Booted(card, assets, str(folder)))

    def _load_generator(
        self, settings: WorkerSettings, folder: Path, boot_id: str
    ) -> tuple[Engine, Card, ModelAssets]:
        draft = locate_draft(settings)

        def adjust(options: RunnerOptions) -> RunnerOptions:
            options = replace(options, claim_pool=self._claim_pool)
            return draft.leave_room(options) if draft else options

        encoding: MediaEncoding | None
        if is_speech(folder):
            runner, card, assets, encoder = load_speech(settings, folder, boot_id, adjust)
            encoding = AudioEncoding(encoder)
        else:
            vision = Vision(settings, folder)
            runner, card, assets = load_model(
                settings, folder, boot_id, self._announce_failure, adjust, vision
            )
            encoding = ImageEncoding(vision.tower) if vision.tower else None
        if encoding:
            self._media = MediaQueue(encoding, lambda *wanted: self._send(MediaWanted(*wanted)))
        self._adapters, card = open_library(settings, runner, card, self._wake)
        self._grammars = GrammarLibrary(
            card,
            assets,
            fetch=lambda key, spec: self._send(GrammarWanted(key, spec)),
            wake=self._wake,
        )
        self._warm_ups = [_load_xgrammar, self._grammars.warm_up]
        engine = Engine(
            runner,
            card,
            assets,
            self._grammars,
            caches=settings.enable_prefix_caching,
            speculates=settings.speculation,
            proposer=load_proposer(settings, draft, runner, assets),
            draft_limits=draft_limits(settings.drafting),
            adapters=self._adapters,
            media=self._media,
            on_suspect=self._announce_suspect,
        )
        return engine, card, assets

    def _ask_for_pool(self, make_claim: Callable[[], PoolClaim]) -> int:
        while True:
            self._send(PoolWanted(make_claim()))
            if not (body := read_frame(self._incoming)):
                os._exit(0)  # the worker has gone
            answer = msgspec.msgpack.decode(body, type=PoolAnswer)
            if answer.refusal is not None:
                raise StartupError(answer.refusal)
            if answer.num_bytes is not None:
                return answer.num_bytes

    def run(self) -> NoReturn:
        threading.Thread(target=self._read_commands, name="commands", daemon=True).start()
        while True:
            while not self._inbox.empty():
                self._obey(self._inbox.get())
            has_computed = self._engine.step()
            report = self._engine.take_report()
            report.num_commands = self._num_commands
            self._send(report)
            if not report.num_held:
                self._obey(self._rest())
            elif not has_computed:
                with contextlib.suppress(queue.Empty):
                    self._obey(self._inbox.get(timeout=_WAITING_REPORT_S))

    def _rest(self) -> Command | None:
        """Waits for a command, and uses a long wait to prepare for the first grammar."""
        while self._warm_ups:
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=_IDLE_S)
            self._warm_ups.pop(0)()
        return self._inbox.get()

    def _obey(self, command: Command | None) -> None:
        match command:
            case None:
                return
            case Admit():
                self._engine.admit(command.attempt)
            case Drop():
                for attempt_id in command.attempts:
                    self._engine.drop(attempt_id)
            case GrammarFetched():
                _load_xgrammar()
                self._grammars.provide(command.key, command.blob, command.problem)
            case MediaFetched():
                assert self._media
                self._media.provide(command.attempt, command.digest, command.data, command.problem)
            case ReadAdapter():
                assert self._adapters
                answer = partial(self._announce_adapter, command.source)
                self._adapters.check(command.source).add_done_callback(answer)
            case ResetCache():
                if isinstance(self._engine, PagedEngine):
                    self._engine.reset_cache()
            case _:
                assert_never(command)
        self._num_commands += 1

    def _wake(self) -> None:
        self._inbox.put(None)

    def _announce_suspect(self, attempt_id: AttemptId | None) -> None:
        self._send(RunningAlone(attempt_id))

    def _announce_adapter(self, source: str, read: Future[Adapter]) -> None:
        try:
            self._send(AdapterRead(source, read.result()))
        except RequestError as error:
            self._send(AdapterRead(source, problem=error.problem))
        except Exception as error:
            log.exception("An adapter could not be read")
            message = f"The worker could not read the adapter ({type(error).__name__})"
            self._send(AdapterRead(source, problem=Problem(500, "computation_failed", message)))

    def _announce_failure(self, reason: str) -> None:
        self._send(BootFailed(reason))

    def _send(self, event: Event) -> None:
        with self._sending:
            self._connection.sendall(frame(event))

    def _read_commands(self) -> None:
        decode = msgspec.msgpack.Decoder(Command).decode
        try:
            while body := read_frame(self._incoming):
                self._inbox.put(decode(body))
            os._exit(0)
        finally:
            os._exit(1)


def _load_xgrammar() -> None:
    """Between steps, since a plug-in may import in one what is hidden meanwhile."""
    with contextlib.suppress(Exception):  # the library tries again, and fails only its requests
        import_xgrammar()


def main() -> NoReturn:
    connection = link_to_parent()
    incoming = connection.makefile("rb")
    try:
        if body := read_frame(incoming):
            StepLoop(connection, incoming, msgspec.msgpack.decode(body, type=Boot)).run()
    except StartupError as error:
        connection.sendall(frame(BootFailed(str(error))))
    except (BrokenPipeError, ConnectionResetError):
        pass  # the worker has gone
    except Exception:
        log.exception("The engine cannot go on")
    os._exit(1)  # without waiting for mask threads or for a device that may hang


if __name__ == "__main__":
    main()
