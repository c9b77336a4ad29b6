"""Gives every rank its part of an adapter. The files travel, since another host may lack them.

A rank packs its part while steps go on, and answers whether it could. So putting an adapter in a
slot is quick, and cannot fail for anything that is in the files.
"""

import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from stanchion_shared.errors import RequestError, bad_request
from stanchion_worker.adapter_runner import LoadedAdapter
from stanchion_worker.adapters.fitting import FittedAdapter
from stanchion_worker.adapters.peft_tensors import AdapterFiles
from stanchion_worker.model_runner import ModelRunner
from stanchion_worker.ranks.link import (
    AdapterPiece,
    AdapterRead,
    ForgetAdapter,
    Message,
    PlaceAdapter,
)

log = logging.getLogger(__name__)

_PIECE_BYTES = 2**20  # a step waits for one at most

Send = Callable[[Message], None]


@dataclass(frozen=True)
class OtherRanks:
    send: Send  # to all of them, from any thread
    answers: queue.SimpleQueue[AdapterRead]
    count: int
    modules: Set[str]  # that they can adapt


class AdapterSender:
    """The first rank's side."""

    def __init__(self, own: ModelRunner, others: OtherRanks) -> None:
        self._own, self._others = own, others
        self._reading, self._counter = threading.Lock(), count()
        self._numbers = weakref.WeakKeyDictionary[LoadedAdapter, int]()
        # A finaliser may run in the middle of a message, so it only leaves a note.
        self._dropped: deque[int] = deque()

    def read(self, folder: Path) -> FittedAdapter:
        files, others = AdapterFiles.read(folder), self._others
        adapter = self._own.fitting.fit(files, others.modules)
        content = msgspec.msgpack.encode(files)
        with self._reading:
            self._numbers[adapter] = number = next(self._counter)
            weakref.finalize(adapter, self._dropped.append, number)
            while self._dropped:
                others.send(ForgetAdapter(self._dropped.popleft()))
            for start in range(0, len(content), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                others.send(AdapterPiece(number, content[start:end], end >= len(content)))
            refusals = [others.answers.get().refusal for _ in range(others.count)]
        if refusal := next(filter(None, refusals), None):
            raise bad_request(refusal)
        return adapter

    def place(self, slot: int, adapter: LoadedAdapter) -> None:
        self._own.place_adapter(slot, adapter)
        self._others.send(PlaceAdapter(slot, self._numbers[adapter]))


class AdapterReceiver:
    """Another rank's side. It takes the messages in their order among the steps."""

    def __init__(self, runner: ModelRunner, answer: Send) -> None:
        self._runner, self._answer = runner, answer
        self._pieces: list[bytes] = []
        self._adapters: dict[int, FittedAdapter] = {}

    def take(self, message: AdapterPiece | PlaceAdapter | ForgetAdapter) -> None:
        match message:
            case AdapterPiece(number, content, is_last):
                self._pieces.append(content)
                if is_last:
                    pieces, self._pieces = self._pieces, []
                    threading.Thread(target=self._fit, args=(number, pieces), daemon=True).start()
            case PlaceAdapter(slot, number):
                self._runner.place_adapter(slot, self._adapters[number])
            case ForgetAdapter(number):
                self._adapters.pop(number, None)

    def _fit(self, number: int, pieces: list[bytes]) -> None:
        refusal = None
        try:
            files = msgspec.msgpack.decode(b"".join(pieces), type=AdapterFiles)
            self._adapters[number] = self._runner.fitting.fit(files)
        except RequestError as error:
            refusal = str(error)
        except Exception as error:  # the first rank waits for an answer, whatever went wrong
            log.exception("An adapter could not be packed")
            refusal = f"a rank could not pack the adapter ({type(error).__name__}); see its log"
        self._answer(AdapterRead(refusal))
