"""An OpenAI-compatible server on loopback that computes nothing and records what it is asked."""

import asyncio
import contextlib
import json
import re

CHAT_PROMPT_TOKENS = 40
CHAT_OUTPUT_TOKENS = 12


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def text_event(text, finish_reason=None, **fields):
    return event(choices=[{"text": text, "finish_reason": finish_reason}], **fields)


def usage(prompt_tokens, completion_tokens, cached_tokens=None):
    details = None if cached_tokens is None else {"cached_tokens": cached_tokens}
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "prompt_tokens_details": details,
    }


class Peer:
    """The server's end of one connection."""

    def __init__(self, writer):
        self._writer = writer

    def reply(self, status, body):
        self.write_raw(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body))

    def refuse(self, status, message):
        self.reply(status, json.dumps({"error": {"message": message}}).encode())

    def open_stream(self):
        self.write_raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")

    async def send(self, chunk):
        """An empty chunk ends the stream."""
        self.write_raw(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        await asyncio.sleep(0)  # lets the client, which shares this loop, read it

    def write_raw(self, data):
        self._writer.write(data)


class FakeServer:
    """Caches in blocks of 16 tokens. Set `answer` to a coroutine function to misbehave."""

    def __init__(self, model, journal):
        self.model = model
        self.api_key = None
        self.bodies = []
        self.answer = self.generate
        self._journal = journal  # shared between servers, to show the order of their turns
        self._cached = set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=256)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def stop(self):
        self._server.close()
        await self._server.wait_closed()

    async def generate(self, peer, body):
        """Four tokens to an event."""
        if "messages" in body:
            counts = usage(CHAT_PROMPT_TOKENS, CHAT_OUTPUT_TOKENS)
            piece = event(choices=[{"delta": {"content": "a b c d "}}])
        else:
            prompt = body["prompt"]
            counts = usage(len(prompt), body["max_tokens"], self._look_up(prompt))
            piece = text_event("a b c d ")
        peer.open_stream()
        for _ in range(0, counts["completion_tokens"], 4):
            await peer.send(piece)
        await peer.send(text_event("", "length") + event(usage=counts) + b"data: [DONE]\n\n")
        await peer.send(b"")

    def _look_up(self, prompt):
        prefixes = {hash(tuple(prompt[:end])) for end in range(16, len(prompt) + 1, 16)}
        num_hits = len(prefixes & self._cached)
        self._cached |= prefixes
        return 16 * num_hits

    async def _serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, EOFError):
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"Content-Length: (\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            answering = asyncio.create_task(self._route(Peer(writer), head, body))
            answering.add_done_callback(lambda _: writer.close())
            try:
                await reader.read()  # until either side hangs up
            finally:
                answering.cancel()

    async def _route(self, peer, head, body):
        if self.api_key and f"\nAuthorization: Bearer {self.api_key}\r" not in head:
            peer.refuse(401, "wrong key")
        elif head.startswith("GET /v1/models "):
            peer.reply(200, json.dumps({"data": [{"id": self.model}]}).encode())
        elif head.startswith(("POST /v1/completions ", "POST /v1/chat/completions ")):
            self.bodies.append(json.loads(body))
            self._journal.append(self.model)
            await self.answer(peer, self.bodies[-1])
        else:
            peer.refuse(404, "no such path")
