"""Keeps an output file to the answers of one input and one model."""

from collections.abc import AsyncIterable
from pathlib import Path

import msgspec

from stanchion_gateway.batches.lines import CustomId, Line, RequestLine
from stanchion_gateway.pipeline.model import ADAPTER_MARK
from stanchion_shared.errors import StartupError


class _Body(msgspec.Struct):
    model: str
    system_fingerprint: str | None = None


class Provenance:
    """With a `local_model`, all answers must be that one's, or its adapters'.

    A server may have several, and may change at any time. There, the lines that ask for the same
    model, or for none, must all be answered by the same one. So must those for an adapter.
    """

    def __init__(self, source: Path, output: Path, local_model: str | None) -> None:
        self._source = source
        self._output = output
        self._local_model = local_model
        self._names: dict[CustomId | None, str] = {}
        self._asked: dict[str, str] = {}  # the model in each line, by the id of its result
        self.authors: dict[str, str] = {}  # by the model that was asked for

    async def read_input(self, lines: AsyncIterable[Line]) -> set[str]:
        """Returns the ids that its results will have."""
        async for line in lines:
            self._names[line.custom_id] = line.name
            self._asked[line.id] = str(line.model or "") if isinstance(line, RequestLine) else ""
        return set(self._asked)

    def check(self, result_id: str, custom_id: CustomId | None, body: bytes | msgspec.Raw) -> None:
        """Raises `StartupError` unless this answer belongs with the others."""
        if result_id not in self._asked:
            shown = f"custom_id {custom_id!r:.200}"
            if name := self._names.get(custom_id):
                fault = f"{name} of {self._source} ({shown}) has changed since it was answered"
            else:
                fault = f"{self._source} no longer has the request with {shown}, which is answered"
            raise StartupError(
                f"{fault} in {self._output}; delete that answer, or choose another output file"
            )
        try:
            answer = msgspec.json.decode(body, type=_Body)
        except msgspec.ValidationError:
            return
        digest = (answer.system_fingerprint or "").partition(ADAPTER_MARK)[2]
        author = f"{answer.model} (adapter {digest})" if digest else answer.model
        earlier = self.authors.setdefault(self._asked[result_id], author)
        if digest:
            if earlier != author:
                raise StartupError(
                    f"{self._output} holds answers from {earlier}, not {author}; choose another "
                    "output file, or serve the earlier adapter"
                )
        elif earlier != (model := self._local_model or author):
            raise StartupError(
                f"{self._output} holds answers from {earlier}, not {model}; choose another output "
                "file, or if they are one model, give that name as --served-model-name"
            )
