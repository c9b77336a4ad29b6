"""What a request offers or hints at, and the model cannot use.

An agent sends such things on every turn, so refusing one would end its conversation. Images are set
aside here too, since only the pipeline knows whether the model takes them.
"""

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import Image, image_mark
from stanchion_shared.errors import RequestError, bad_request


class LeftOut:
    def __init__(self) -> None:
        self._notes: dict[str, None] = {}
        self.images: list[Image] = []

    @property
    def notes(self) -> list[str]:
        return list(self._notes)

    def add(self, what: str, reason: str) -> None:
        self._notes[f"{what}, {reason}."] = None

    def hint(self, param: str) -> None:
        self.add(param, "which has no effect here")

    def tool(self, kind: str) -> None:
        self.add(f"the tool of type {kind[:40]!r}", "which this server does not provide")

    def history(self, kind: str) -> None:
        self.add(f"history of type {kind[:40]!r}", "which only its own provider can read")

    def media(self, kind: str) -> str:
        """Returns what the model reads in its place, so that it does not guess at the content."""
        self.add(f"content of type {kind[:40]!r}", "which the model cannot read")
        return f"[Content of type {kind[:40]} was left out, because you cannot read it.]"

    def image(self, image: Image) -> str:
        """Returns the mark that keeps its place."""
        self.images.append(image)
        return image_mark(len(self.images) - 1)


def unreadable_media(kind: str, param: str) -> RequestError:
    return bad_request(
        f"{param} has the type {kind[:40]!r}, which is not supported there; send text, or "
        "images in this API's own form.",
        param=param,
        code="unsupported_parameter",
    )


def forced_hosted_tool(kind: str) -> RequestError:
    complaint = (
        f"forces a tool of type {kind[:40]!r}, which this server does not provide; offer a "
        "function that does its work, or let the model choose"
    )
    return bad_field("tool_choice", complaint, code="unsupported_parameter")
