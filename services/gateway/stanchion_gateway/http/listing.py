"""OpenAI's paged lists."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import Field

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.http.body import json_response
from stanchion_gateway.protocols.adapter import Json
from stanchion_gateway.protocols.shapes import Shape, validate
from stanchion_shared.errors import RequestError


class _Page(Shape):
    limit: Annotated[int, Field(ge=1, le=10_000)]
    after: str = ""
    order: Literal["asc", "desc"] = "desc"


async def list_page(
    http: Request,
    ids: list[str],
    describe: Callable[[str], Awaitable[Json | None]],
    *,
    default_limit: int,
) -> Response:
    """`ids` are oldest first. `after` need not exist any more: clients delete as they list."""
    page = validate(_Page, {"limit": default_limit, **http.query_params})
    if page.order == "asc":
        ids = [each for each in ids if each > page.after]
    else:
        ids = [each for each in reversed(ids) if not page.after or each < page.after]
    items: list[Json] = []
    for each in ids:
        if len(items) > page.limit:
            break
        try:
            if item := await describe(each):
                items.append(item)
        except RequestError as error:
            if error.problem.status >= 500:  # the others are hidden, gone or in another format
                raise
    return _page_of(items, page.limit)


def list_items(http: Request, items: list[Json], *, default_limit: int) -> Response:
    """For a list that never changes, and whose ids have no order of their own."""
    page = validate(_Page, {"limit": default_limit, **http.query_params})
    items = items if page.order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if page.after and page.after not in ids:
        raise bad_field("after", f"is {page.after[:100]!r}, which is not in this list")
    return _page_of(items[ids.index(page.after) + 1 :] if page.after else items, page.limit)


def _page_of(items: list[Json], limit: int) -> Response:
    data = items[:limit]
    return json_response(
        {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(items) > limit,
        }
    )
