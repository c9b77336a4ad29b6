"""Reads a multipart upload as it arrives. Starlette would first spool it to a temporary file."""

from collections.abc import AsyncIterator

from fastapi import Request
from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from stanchion_gateway.field_errors import missing_field
from stanchion_shared.errors import Problem, RequestError, bad_request

_MAX_OTHER_BYTES = 2**16  # of headers and of fields other than the file


class Upload:
    """`fields` and `filename` are complete once `content` has been read to its end."""

    def __init__(self, http: Request, max_file_bytes: int, flag: str = "--max-file-bytes") -> None:
        kind, options = parse_options_header(http.headers.get("content-type", ""))
        if kind != "multipart/form-data" or not options.get("boundary"):
            raise bad_request("Send the file as multipart/form-data, in a field named `file`.")
        self._http = http
        self._boundary = options["boundary"]
        self._max_file_bytes = max_file_bytes
        self._flag = flag
        self._values: dict[str, list[bytes]] = {}
        self.filename: str | None = None

    @property
    def fields(self) -> dict[str, str | list[str]]:
        """A name that ends in `[]` has a list, and any other its last value."""
        return {
            name: texts if name.endswith("[]") else texts[-1]
            for name, values in self._values.items()
            if (texts := [value.decode(errors="replace") for value in values])
        }

    async def content(self) -> AsyncIterator[bytes]:
        name, num_bytes, num_file_bytes = "", 0, 0
        try:
            # In Latin-1 any header can be read, so no filename spoils an upload.
            parser = PushMultipartParser(self._boundary, header_charset="latin-1")
            async for chunk in self._http.stream():
                pieces = []
                for event in parser.parse(chunk) if chunk else ():
                    if isinstance(event, MultipartSegment):
                        name = self._begin(event)
                    elif event and name == "file":
                        pieces.append(event)
                    elif event:
                        self._values[name][-1] += event
                num_bytes += len(chunk)
                num_file_bytes += sum(map(len, pieces))
                self._check_sizes(num_file_bytes, num_bytes - num_file_bytes)
                yield b"".join(pieces)
        except MultipartError as error:
            raise bad_request(f"The upload is not valid multipart/form-data: {error}") from None
        try:
            parser.close()
        except MultipartError:
            message = "The upload ends before its closing boundary; send it again."
            raise bad_request(message) from None
        if self.filename is None:
            raise missing_field("file")

    def _begin(self, part: MultipartSegment) -> str:
        if part.name == "file":
            if self.filename is not None:
                raise bad_request("The form has two files; upload one at a time.", param="file")
            given = "upload" if part.filename is None else part.filename
            self.filename = given.encode("latin-1").decode(errors="replace")[:255]
        else:
            self._values.setdefault(str(part.name), []).append(b"")
        return str(part.name)

    def _check_sizes(self, num_file_bytes: int, num_other_bytes: int) -> None:
        if num_file_bytes > self._max_file_bytes:
            message = (
                f"The file is larger than {self._max_file_bytes} bytes; split it, or start the "
                f"server with a larger {self._flag}."
            )
            raise RequestError(Problem(413, "file_too_large", message, "file"))
        if num_other_bytes > _MAX_OTHER_BYTES:
            raise bad_request("The form is too large; the content goes in a field named `file`.")
