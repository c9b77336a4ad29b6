"""The gateway's app on a real socket, in front of a fake fleet."""

import asyncio
import json
import os
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import uvicorn
from prometheus_client import CollectorRegistry

from stanchion_gateway.batches.archive import Archive
from stanchion_gateway.conversations.requests import Conversations
from stanchion_gateway.http.app import create_app
from stanchion_gateway.keys.keyring import Keyring
from stanchion_gateway.pipeline.metering import Meter
from stanchion_gateway.pipeline.observation import Observer
from stanchion_gateway.pipeline.stages import Pipeline
from stanchion_gateway.settings import GatewaySettings
from stanchion_gateway.storage.folder import FolderStorage
from stanchion_shared.hints import MemoryHints
from stanchion_shared.telemetry.tracing import Tracer
from tests.gateway.fake_fleet import MODEL, FakeFleet

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hi"}]
_MINIMAL_BODIES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Once upon a time"}}
_MINIMAL_BODIES[RESPONSES] = {"input": "Hi"}
_MINIMAL_BODIES[MESSAGES] = {"messages": HELLO, "max_tokens": 500}


class Gateway:
    def __init__(self, fleet, port):
        self.fleet = fleet
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=30, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def post(self, path, headers=None, **fields):
        body = json.dumps({"model": MODEL, **_MINIMAL_BODIES.get(path, {}), **fields})
        return self.http.post(path, content=body, headers=headers)

    def reply(self, path, **fields):
        response = self.post(path, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, path, **fields):
        response = self.post(path, stream=True, **fields)
        assert response.status_code == 200, response.text
        return parse_events(response.text)

    def refusal(self, path, status=400, **fields):
        response = self.post(path, **fields)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def last_prompt(self):
        return self.reply("/detokenize", tokens=self.fleet.specs[0].prompt_ids)["prompt"]

    def prompt(self, **fields):
        """The text that the model is given for a chat."""
        tokens = self.reply("/tokenize", **{"messages": HELLO, **fields})["tokens"]
        return self.reply("/detokenize", tokens=tokens)["prompt"]


def parse_events(text):
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


@contextmanager
def raw_post(port, path, fields):
    """A client that sends its request, reads nothing, and leaves at the end of the block."""
    body = json.dumps(fields)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall((head + body).encode())
        yield


async def render_metrics():
    return b"requests_total 7\n"


@contextmanager
def serve(folder=Path(os.devnull), hints=None, fleet=None, **fields):
    """Without a folder, nothing can be stored. Gateways share what they are both given."""
    fleet, settings = fleet or FakeFleet(), GatewaySettings(**fields)
    keyring, hints = Keyring.of(settings), hints or MemoryHints()
    archive = Archive(FolderStorage(folder), settings.max_stored_bytes)
    pipeline = Pipeline(fleet, settings, Meter(keyring, hints, fleet.usage), archive.read_file)
    observer = Observer(Tracer("gateway", fleet.id), CollectorRegistry())
    stores = hints, archive.storage, archive.quota
    conversations = Conversations(pipeline, observer, *stores)
    app = create_app(conversations, archive, observer, render_metrics)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))

    async def run(listener):
        conversations.background.watch(keyring)
        await server.serve([listener])
        await conversations.background.stop()
        await archive.storage.close()

    # The socket listens already, so a client need not wait for the server to start.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=(run(listener),))
        gateway = Gateway(fleet, listener.getsockname()[1])
        thread.start()
        try:
            yield gateway
        finally:
            gateway.http.close()
            gateway.openai.close()
            server.should_exit = True
            thread.join()
