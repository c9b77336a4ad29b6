import json
import socket
import subprocess

import openai
import pytest

from tests.harness.fleet import FAKE
from tests.harness.servers import Nats, Redis, wait_until
from tests.harness.stack import Stack
from tests.harness.streams import Stream

ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def client_for(stack, key):
    return stack.client.with_options(api_key=key)


def test_a_full_queue_refuses_at_once_and_keys_stay_apart(tmp_path):
    with Stack(tmp_path, env=FAKE) as stack:
        stack.serve("--max-num-seqs", 1, "--max-queued-tokens", 300, "--api-key", "heavy", "light")
        stack.http.headers["Authorization"] = "Bearer heavy"

        def complete(key, prompt, **fields):
            return client_for(stack, key).completions.create(
                model=stack.model, prompt=prompt, **fields
            )

        def cached(key, **extra):
            reply = complete(key, [50] * 40, max_tokens=1, extra_body=extra)
            return reply.usage.prompt_tokens_details.cached_tokens

        hits = [cached("heavy"), cached("heavy"), cached("light"), cached("heavy", cache_salt="s")]
        assert hits == [0, 39, 0, 0]

        blocker = complete("heavy", "x", stream=True, extra_body=ENDLESS)
        next(blocker)
        heavy = [
            Stream(stack, [60] * 100, client_for(stack, "heavy"), max_tokens=50) for _ in range(3)
        ]
        wait_until(lambda: stack.metric("vllm:num_requests_waiting") == 3, "the queue")
        with pytest.raises(openai.RateLimitError) as caught:
            complete("heavy", [60] * 100, stream=True)
        assert caught.value.response.headers["Retry-After"] == "1"

        light = Stream(stack, [70] * 100, client_for(stack, "light"), max_tokens=2)
        wait_until(lambda: stack.metric("vllm:num_requests_waiting") == 4, "the queue")
        blocker.close()
        light.result()
        assert sum(stream.is_done for stream in heavy) <= 1
        assert all(stream.result() for stream in heavy)


def test_a_client_that_stops_reading_is_paused_and_loses_nothing(tmp_path):
    with Stack(tmp_path, env={"STANCHION_BACKEND": "null"}) as stack, socket.socket() as reader:
        stack.serve()
        request = {"prompt": "x", "n": 16, "seed": 1, **ENDLESS}
        body = json.dumps(request | {"stream": True})
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", stack.port))
        reader.sendall(
            f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(
            lambda: stack.metric("vllm:generation_tokens_total") > 4096, "the buffers to fill"
        )
        wait_until(lambda: stack.metric("stanchion_paused_requests"), "the pause")
        stack.wait_until_idle()
        assert stack.metric("vllm:generation_tokens_total") < 16 * 8000

        expected = stack.http.post("/v1/completions", json=request).json()["choices"]
        texts = [""] * 16
        with reader.makefile("rb") as lines:
            for line in lines:
                if line.startswith(b"data: {"):
                    for choice in json.loads(line[6:])["choices"]:
                        texts[choice["index"]] += choice["text"]
        assert texts == [choice["text"] for choice in expected]


def test_credentials_and_tls_work_and_stay_out_of_the_logs(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    subprocess.run(
        f"openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -out {cert} "
        f"-keyout {key} -addext subjectAltName=IP:127.0.0.1".split(),
        check=True,
        capture_output=True,
    )
    password, escaped = "p@ss/w0rd", "p%40ss%2Fw0rd"
    nats_tls = ["--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert]
    redis_tls = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    with (
        Nats("--user", "me", "--pass", password, *nats_tls) as nats,
        Redis("--requirepass", password, *redis_tls) as redis,
        Stack(tmp_path, env=FAKE) as stack,
    ):
        serve = stack.serve(
            *("--nats-url", f"tls://me:{escaped}@127.0.0.1:{nats.port}"),
            *("--redis-url", f"rediss://:{escaped}@127.0.0.1:{redis.port}"),
            *("--tls-ca-file", cert, "--tls-cert-file", cert, "--tls-key-file", key),
            *("--api-key", "s3cret-key", "--log-level", "debug"),
        )
        Stream(stack, "confidential " * 40, client_for(stack, "s3cret-key"), max_tokens=2).result()
        tls = {"ssl_ca_certs": cert, "ssl_certfile": cert, "ssl_keyfile": key}
        wait_until(lambda: redis.keys("*block*", password=password, ssl=True, **tls), "the index")
        visible = stack.log + " ".join(" ".join(child.cmdline()) for child in serve.descendants())
    assert not any(secret in visible for secret in ("w0rd", "s3cret", "confidential"))


def test_a_wrong_nats_password_is_reported_by_health_and_the_log(tmp_path):
    with Nats("--user", "me", "--pass", "right") as nats, Stack(tmp_path) as stack:
        stack.start(
            "gateway", "--port", stack.port, "--nats-url", f"nats://me:wr0ng@127.0.0.1:{nats.port}"
        )
        wait_until(lambda: "Authorization Violation" in stack.log, "the log line")
        assert "NATS is not connected" in wait_until(lambda: stack.get("/health"), "the port").text
        assert "wr0ng" not in stack.log
