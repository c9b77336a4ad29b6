import pytest

from stanchion_gateway.batches.lines import BrokenLine, RequestLine, read_lines
from tests.bulk.batch_files import URL, request_line, request_lines

TEXT = request_lines(3, stop="🚲\u2028")


async def read(data, size=1000, endpoint=None):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return [line async for line in read_lines(chunks(), endpoint)]


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
async def test_how_a_file_was_saved_makes_no_difference(encoding, newline, size):
    text = TEXT.replace("\n", f"{newline} {newline}").rstrip()
    lines = await read(text.encode(encoding), size)
    assert [line.id for line in lines] == [line.id for line in await read(TEXT.encode())]
    assert [line.number for line in lines] == [1, 3, 5]
    assert "Größe 2".encode() in lines[2].body


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (b'{"custom_id": "a", "body"', "not valid JSON"),
        (request_line(5).encode("cp1252"), "not valid Unicode"),
        (b"[1]", "one JSON object"),
        (b'{"custom_id": 7}', "custom_id that is a string"),
        (b'{"custom_id": "a", "method": "GET"}', "method POST"),
        (b'{"custom_id": "a", "url": "/v1/chat/completions"}', f"the url {URL}"),
        (b'{"custom_id": "a", "body": "hi"}', "body that is a JSON object"),
        (request_line(0).encode(), "repeats the custom_id of line 1"),
    ],
)
async def test_a_broken_line_is_named_and_spares_its_neighbours(text, complaint):
    data = request_line(0).encode() + text.rstrip() + b"\n" + request_line(1).encode()
    lines = await read(data, endpoint=URL)
    assert list(map(type, lines)) == [RequestLine, BrokenLine, RequestLine]
    assert lines[1].message.startswith("Line 2 ")
    assert complaint in lines[1].message
