"""What every bus does, on top of a transport that only moves bytes."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import msgspec

from stanchion_shared.telemetry.tracing import Headers, current_headers
from stanchion_shared.wire import subjects
from stanchion_shared.wire.messages import Message

log = logging.getLogger(__name__)


class Envelope(msgspec.Struct, frozen=True, omit_defaults=True):
    message: Message
    reply_to: str | None = None
    question_id: int = 0
    headers: Headers = None  # travels beside the payload, and is filled in on arrival


Handler = Callable[[Envelope], None]
Receiver = Callable[[bytes, Headers], None]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode


class Bus(ABC):
    """Delivers each message at most once, of any size, in order per publisher and subject.

    Publishing never blocks or raises. Handlers run on the event loop and must not block it.
    """

    def __init__(self) -> None:
        self._answers_subject = subjects.inbox(subjects.new_id())
        self._questions: dict[int, asyncio.Future[Message]] = {}
        self._num_questions = 0

    @property
    @abstractmethod
    def is_connected(self) -> bool: ...

    @abstractmethod
    def _send(self, subject: str, payload: bytes, headers: Headers = None) -> None: ...

    @abstractmethod
    def _listen(self, subject: str, receiver: Receiver) -> Callable[[], None]: ...

    @abstractmethod
    async def close(self) -> None:
        """Sends what is still queued, if it can, and lets go of the transport."""

    def publish(self, subject: str, message: Message, headers: Headers = None) -> None:
        self._send(subject, _encode(Envelope(message)), headers)

    def subscribe(self, subject: str, handler: Handler) -> Callable[[], None]:
        """Returns the function that ends the subscription."""
        return self._listen(subject, partial(_deliver, handler))

    def ask(self, subject: str, question: Message) -> "asyncio.Future[Message]":
        """Either message may be lost, so the caller must bound its wait and cancel the future."""
        if self._num_questions == 0:
            self.subscribe(self._answers_subject, self._on_answer)
        self._num_questions += 1
        question_id = self._num_questions
        future = self._questions[question_id] = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda _: self._questions.pop(question_id))
        payload = _encode(Envelope(question, self._answers_subject, question_id))
        self._send(subject, payload, current_headers())
        return future

    def answer(self, question: Envelope, answer: Message) -> None:
        if question.reply_to is not None:
            self._send(question.reply_to, _encode(Envelope(answer, None, question.question_id)))

    def _on_answer(self, envelope: Envelope) -> None:
        future = self._questions.get(envelope.question_id)
        if future is not None and not future.done():
            future.set_result(envelope.message)


def _deliver(handler: Handler, payload: bytes, headers: Headers) -> None:
    try:
        envelope = _decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        log.warning("Ignored a message that this version cannot read: %s", error)
        return
    try:
        handler(msgspec.structs.replace(envelope, headers=headers) if headers else envelope)
    except Exception:
        log.exception("Could not handle a %s message", type(envelope.message).__name__)
