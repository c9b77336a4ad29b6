"""A response's numbered events: how they are written, and how ones that were kept are read."""

from collections.abc import Sequence

import msgspec

from stanchion_gateway.protocols.adapter import Json, named_event
from stanchion_gateway.protocols.errors import error_body
from stanchion_shared.errors import Problem


class EventStream:
    def __init__(self, num_sent: int = 0) -> None:
        self._unsent: list[bytes] = []
        self._num_events = num_sent

    def emit(self, kind: str, **fields: object) -> None:
        event = {"type": kind, "sequence_number": self._num_events, **fields}
        self._unsent.append(named_event(event))
        self._num_events += 1

    def emit_error(self, problem: Problem) -> None:
        # The API has the fields at the top, but the openai client raises only on `error`.
        error = error_body(problem)["error"]
        self.emit("error", **{key: error[key] for key in ("code", "message", "param")}, error=error)

    def emit_failure(self, response: Json, problem: Problem) -> None:
        self.emit_error(problem)
        code = "invalid_prompt" if problem.status == 400 else "server_error"
        cause = {"code": code, "message": problem.message}
        failed = {"status": "failed", "error": cause, "completed_at": None}
        self.emit("response.failed", response=response | failed)

    def take(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)


def split_events(stream: bytes) -> list[str]:
    return [f"{event}\n\n" for event in stream.decode().split("\n\n")[:-1]]


def response_in(event: str) -> Json:
    response: Json = _data(event)["response"]
    return response


def interrupted(events: Sequence[str], problem: Problem | None) -> bytes:
    """What ends these events with a failure or, without a problem, as cancelled."""
    done = (event for event in events if event.startswith("event: response.output_item.done\n"))
    response = response_in(events[0]) | {"output": [_data(event)["item"] for event in done]}
    stream = EventStream(len(events))
    if problem:
        stream.emit_failure(response, problem)
    else:  # the API has no event of its own for this
        stream.emit("response.incomplete", response=response | {"status": "cancelled"})
    return stream.take()


def _data(event: str) -> Json:
    return msgspec.json.decode(event.partition("\ndata: ")[2], type=Json)
