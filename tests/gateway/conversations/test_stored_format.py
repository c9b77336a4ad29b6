"""Responses that were stored in format 1 open whole.

The file has the keys and values of three: one that was stored, a background one that went on from
it, and a background one whose gateway stopped in the middle of a word.
"""

import asyncio
import json
from pathlib import Path

from stanchion_gateway.storage.folder import FolderStorage
from tests.gateway.fake_fleet import FakeFleet, tokens_of
from tests.gateway.serving import serve

ENTRIES = json.loads(Path(__file__).with_name("format-1.json").read_text())


async def restore(folder):
    storage = FolderStorage(folder)
    for key, value in ENTRIES.items():
        await storage.put(key, value.encode())
    await storage.close()


def test_they_open_and_the_unfinished_one_carries_on(tmp_path):
    asyncio.run(restore(tmp_path))
    stored, ended, unfinished = (k.split(".")[2] for k in ENTRIES if k.startswith("response."))
    (fleet := FakeFleet()).say(*[0] * len(tokens_of("Begun in größ")), "er.")

    with serve(tmp_path, fleet=fleet) as gateway:
        client = gateway.openai.responses
        assert client.retrieve(stored).output_text == "Hello there."
        assert [item.role for item in client.input_items.list(ended)] == [
            "user",
            "assistant",
            "user",
        ]
        for id_, text in ((ended, "Hello there."), (unfinished, "Begun in größer.")):
            events = list(client.retrieve(id_, stream=True))
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(getattr(event, "delta", "") for event in events) == text
            assert client.retrieve(id_).output_text == text
