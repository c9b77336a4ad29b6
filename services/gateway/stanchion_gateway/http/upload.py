"""Reads a multipart upload as it arrives. Starlette would first spool it to a temporary file."""

from collections.abc import AsyncIterator

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from stanchion_shared.errors import Problem, RequestError, bad_request

_MAX_OTHER_BYTES = 2**16  # of headers and of fields other than the file


class Upload:
    """`fields` and `filename` are complete once `content` has been read to its end."""

    def __init__(self, http: Request, max_file_bytes: int) -> None:
        kind, options = parse_options_header(http.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise bad_request("Send the file as multipart/form-data, with `file` and `purpose`.")
        self._http = http
        self._boundary = options[b"boundary"]
        self._max_file_bytes = max_file_bytes
        self._headers = bytearray()
        self._name = ""
        self._pieces: list[bytes] = []
        self._num_file_bytes = 0
        self._is_complete = False
        self.fields: dict[str, bytes] = {}
        self.filename: str | None = None

    async def content(self) -> AsyncIterator[bytes]:
        num_bytes = 0
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": lambda: self._headers.extend(b"\n"),
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
            async for chunk in self._http.stream():
                parser.write(chunk)
                num_bytes += len(chunk)
                self._check_sizes(num_bytes)
                yield b"".join(self._pieces)
                self._pieces.clear()
        except FormParserError as error:
            raise bad_request(f"The upload is not valid multipart/form-data: {error}") from None
        if not self._is_complete:
            raise bad_request("The upload ends before its closing boundary; send it again.")
        if self.filename is None:
            raise bad_request("file is required.", param="file", code="missing_required_parameter")

    def _check_sizes(self, num_bytes: int) -> None:
        if self._num_file_bytes > self._max_file_bytes:
            message = (
                f"The file is larger than {self._max_file_bytes} bytes; split it, or start the "
                "server with a larger --max-file-bytes."
            )
            raise RequestError(Problem(413, "file_too_large", message, "file"))
        if num_bytes - self._num_file_bytes > _MAX_OTHER_BYTES:
            raise bad_request("The form is too large; the content goes in a field named `file`.")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._headers += data[start:end]

    def _on_headers_finished(self) -> None:
        options: dict[bytes, bytes] = {}
        for header in bytes(self._headers).split(b"\n"):
            if header.lower().startswith(b"content-disposition"):
                options = parse_options_header(header)[1]
        self._headers.clear()
        self._name = options.get(b"name", b"").decode(errors="replace")
        if self._name == "file":
            if self.filename is not None:
                raise bad_request("The form has two files; upload one at a time.", param="file")
            self.filename = options.get(b"filename", b"upload").decode(errors="replace")[:255]

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == "file":
            self._pieces.append(data[start:end])
            self._num_file_bytes += end - start
        else:
            self.fields[self._name] = self.fields.get(self._name, b"") + data[start:end]

    def _on_end(self) -> None:
        self._is_complete = True
