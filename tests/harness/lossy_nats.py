"""A proxy in front of a real NATS server that loses the messages a test names."""

import contextlib
import socket
import threading

import msgspec

from tests.harness.servers import free_port


class LossyNats:
    def __init__(self, nats):
        self._server_port = nats.port
        self._listener = socket.create_server(("127.0.0.1", port := free_port()))
        self.url = f"nats://127.0.0.1:{port}"
        self._lock = threading.Lock()
        self._should_lose = None
        self.has_lost = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def lose_one(self, kind, condition=lambda message: True):
        with self._lock:
            self.has_lost = False
            self._should_lose = lambda message: message["type"] == kind and condition(message)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError):
            server = socket.create_connection(("127.0.0.1", self._server_port))
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._copy, args=(server, client), daemon=True).start()
            with server, client.makefile("rb") as incoming:
                for line in incoming:
                    verb, *fields = line.split()
                    payload = (
                        incoming.read(int(fields[-1]) + 2) if verb in (b"PUB", b"HPUB") else b""
                    )
                    header_bytes = int(fields[-2]) if verb == b"HPUB" else 0
                    if not self._loses(payload[header_bytes:-2]):
                        server.sendall(line + payload)
                server.shutdown(socket.SHUT_RDWR)

    def _copy(self, server, client):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)

    def _loses(self, payload):
        with self._lock:
            if not payload or self._should_lose is None:
                return False
            if payload[0] == 0:
                message = msgspec.msgpack.decode(payload[1:])["message"]
            else:
                message = {"type": "part", "index": int.from_bytes(payload[9:13], "little")}
            if self._should_lose(message):
                self._should_lose, self.has_lost = None, True
                return True
            return False
