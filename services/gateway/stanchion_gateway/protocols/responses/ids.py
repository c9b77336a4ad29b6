"""The ids of responses and their items. Each tells where its owner is kept, so none is searched."""

import re
import secrets

from stanchion_shared.errors import Problem, RequestError

_PREFIX = "resp_"
_RECENT = f"{_PREFIX}m"  # in memory; a stored one has only hexadecimal digits
_DIGITS = "[0-9a-f]{32}"
_ITEM = re.compile(rf"[a-z]+_(m?{_DIGITS})_(in)?[0-9]+")
_ITEM_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}


def new_recent_id() -> str:
    return _RECENT + secrets.token_hex(16)


def is_recent(text: str) -> bool:
    return re.fullmatch(_RECENT + _DIGITS, text) is not None


def item_id(response_id: str, kind: str, index: int, *, is_input: bool = False) -> str:
    place = f"in{index}" if is_input else index
    return f"{_ITEM_PREFIXES.get(kind, 'item')}_{response_id.removeprefix(_PREFIX)}_{place}"


def owner_of(item: str) -> tuple[str, bool] | None:
    """The response that an item's id names, and whether it is among that one's input."""
    match = _ITEM.fullmatch(item)
    return (_PREFIX + match[1], bool(match[2])) if match else None


def not_found(kind: str, id_: str, param: str | None = None) -> RequestError:
    message = (
        f"There is no {kind.replace('_', ' ')} {id_[:100]!r}. It may have expired, been deleted or "
        "made with store set to false, or belong to another API key. Send the whole conversation "
        "in input; to keep a response for longer, set store to true."
    )
    return RequestError(Problem(404, f"{kind}_not_found", message, param))
