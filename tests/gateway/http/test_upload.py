"""A form is read however it is cut into chunks, and a broken one is refused by its fault."""

from types import SimpleNamespace

import pytest

from stanchion_gateway.http.upload import Upload
from stanchion_shared.errors import RequestError


def part(name, value, options=b""):
    head = b'--B\r\nContent-Disposition: form-data; name="%b"%b' % (name, options)
    return b"%b\r\n\r\n%b\r\n" % (head, value)


FILE, PURPOSE, END = part(b"file", b"a\r\n--b"), part(b"purpose", b"batch"), b"--B--\r\n"


async def read(form, size=1000):
    async def stream():
        for start in range(0, len(form) + size, size):  # the last is empty, as Starlette's is
            yield form[start : start + size]

    headers = {"content-type": "multipart/form-data; boundary=B"}
    upload = Upload(SimpleNamespace(headers=headers, stream=stream), max_file_bytes=10)
    return b"".join([piece async for piece in upload.content()]), upload.fields, upload.filename


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("form", [FILE + PURPOSE + END, PURPOSE + FILE + END])
async def test_chunks_and_the_order_of_fields_make_no_difference(form, size):
    assert await read(form, size) == (b"a\r\n--b", {"purpose": "batch"}, "upload")


@pytest.mark.parametrize(("encoding", "filename"), [("utf-8", "voilà"), ("cp1252", "voil\ufffd")])
async def test_a_filename_in_any_encoding_is_taken(encoding, filename):
    form = part(b"file", b"a", '; filename="voilà"'.encode(encoding)) + END
    assert (await read(form))[2] == filename


@pytest.mark.parametrize(
    ("form", "complaint"),
    [
        (PURPOSE + END, "file is required"),
        (FILE + FILE + END, "two files"),
        (FILE + PURPOSE, "ends before its closing boundary"),
        ((FILE + END).replace(b"\r", b""), "not valid multipart"),
        (part(b"file", b"a" * 11) + END, "larger than 10 bytes"),
        (part(b"other", b"a" * 70_000) + END, "form is too large"),
    ],
    ids=["no file", "two files", "cut short", "bare newlines", "large file", "large field"],
)
async def test_a_bad_form_is_refused_by_its_fault(form, complaint):
    with pytest.raises(RequestError, match=complaint):
        await read(form)
