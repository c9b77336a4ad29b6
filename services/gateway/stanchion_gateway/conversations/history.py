"""Finds the items that a request names by id, and makes the whole conversation of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stanchion_gateway.conversations.kept import KeptResponses
from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.protocols.adapter import Json, encode
from stanchion_gateway.protocols.responses import ids
from stanchion_gateway.protocols.responses.items import InputItem
from stanchion_gateway.protocols.responses.request import History, ResponsesRequest
from stanchion_gateway.protocols.shapes import validate
from stanchion_shared.errors import RequestError, bad_request

_MAX_ITEMS = 50_000  # about as many as one body can hold


@dataclass
class Found:
    """As it was kept. What is missing is refused when the task is made."""

    room: int  # in bytes, for the earlier items
    earlier: list[Json] | None = None
    referenced: dict[str, Json] = field(default_factory=dict)

    def history(self) -> History:
        if self.earlier and (
            len(self.earlier) > _MAX_ITEMS or len(encode(self.earlier)) > self.room
        ):
            raise _too_long()
        return History(
            None if self.earlier is None else [validate(InputItem, each) for each in self.earlier],
            {id_: validate(InputItem, item) for id_, item in self.referenced.items()},
        )

    def conversation(self, request: ResponsesRequest, body: Json, response_id: str) -> list[Json]:
        """Every item in full, with an id of its own, as it is kept and listed."""
        given = body.get("input") or []
        if isinstance(request.input, str):
            given = [{"role": "user", "content": request.input}]
        own = (
            self.referenced[item.id or ""] if item.type == "item_reference" else _in_full(sent)
            for item, sent in zip(request.items, given, strict=True)
        )
        items: dict[str, Json] = {}
        for index, item in enumerate([*(self.earlier or ()), *own]):
            if not isinstance(id_ := item.get("id"), str) or not id_ or id_ in items:
                id_ = ids.item_id(response_id, item["type"], index, is_input=True)
            items[id_] = item | {"id": id_}
        return list(items.values())


async def find_history(request: ResponsesRequest, kept: KeptResponses, max_bytes: int) -> Found:
    """It may take `max_bytes`, or ids would get around the limit on a body."""
    found = Found(max_bytes)
    if (previous := request.previous_response_id) and (response := await kept.find(previous)):
        if response["status"] in ("queued", "in_progress"):
            complaint = f"names a response that is {response['status']}; wait for it, or cancel it"
            raise bad_field("previous_response_id", complaint)
        if (items := await kept.input_items(previous)) is not None:
            found.earlier = items + response["output"]
    wanted: dict[tuple[str, bool] | None, Counter[str]] = defaultdict(Counter)
    for id_ in _references(request):
        wanted[ids.owner_of(id_)][id_] += 1
    for owner, counts in wanted.items():
        if owner is None or not (items := await _items_of(kept, *owner)):
            break
        for item in items:
            if count := counts[item["id"]]:
                found.referenced[item["id"]] = item
                found.room -= count * len(encode(item))
        if found.room < 0:
            raise _too_long()
    return found


def _too_long() -> RequestError:
    message = (
        f"The conversation has grown beyond --max-body-bytes or {_MAX_ITEMS} items; begin a new "
        "one with its latest items in input."
    )
    return bad_request(message, param="input", code="limit_exceeded")


async def _items_of(kept: KeptResponses, response_id: str, is_input: bool) -> list[Json] | None:
    if is_input:
        return await kept.input_items(response_id)
    return response["output"] if (response := await kept.find(response_id)) else None


def _references(request: ResponsesRequest) -> list[str]:
    return [item.id or "" for item in request.items if item.type == "item_reference"]


def _in_full(sent: Json) -> Json:
    """With the fields that a request may leave out, and a listing may not."""
    item = {"type": "message", "status": "completed"}
    item |= {name: value for name, value in sent.items() if value is not None}
    if item["type"] != "message":
        return item
    part: Json = {"type": "input_text"}
    if item["role"] == "assistant":
        part = {"type": "output_text", "annotations": [], "logprobs": []}
    content = item.get("content", "")
    parts = [content] if isinstance(content, str) else content
    return item | {"content": [part | {"text": p} if isinstance(p, str) else p for p in parts]}
