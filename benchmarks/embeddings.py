"""Compares a server's throughput and results with sentence-transformers', in one run.

The two take turns on the same texts and cores. The server is timed through HTTP, with its client
in this process; sentence-transformers is called directly, with all the texts at once.
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from stanchion_shared.process.machine import available_cores
from tests.harness import encoder_samples as samples
from tests.harness.encoder_samples import EMBEDDER, QUERY, RERANKER
from tests.harness.stack import Stack

BATCH_SIZE = 32  # sentence-transformers' default, and the texts in one request
NUM_CLIENTS = 8
NUM_ROUNDS = 3
WORDS = " ".join(samples.TEXTS[:2] + samples.LONG.split()[2:9]).split()

own = threading.local()  # each client's


def make_texts(count, fewest_words, most_words):
    rng = random.Random(0)
    lengths = [rng.randint(fewest_words, most_words) for _ in range(count)]
    return [" ".join(rng.choices(WORDS, k=length)) for length in lengths]


@contextmanager
def serving(model):
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder), model=model) as stack:
        stack.serve("--device", "cpu")
        yield stack


def embed(stack, texts):
    reply = stack.http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})
    return vectors_in(reply.raise_for_status().json())


def embed_plainly(stack, texts):
    """With the standard library's client, which takes less of the cores than httpx."""
    if not hasattr(own, "connection"):
        own.connection = http.client.HTTPConnection("127.0.0.1", stack.port)
    body = json.dumps({"input": texts, "encoding_format": "base64"})
    own.connection.request("POST", "/v1/embeddings", body.encode())
    return vectors_in(json.load(own.connection.getresponse()))


def vectors_in(reply):
    return [np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]]


def score(stack, texts):
    reply = stack.http.post("/v1/score", json={"text_1": QUERY, "text_2": texts})
    return [item["score"] for item in reply.raise_for_status().json()["data"]]


def compare(label, texts, per_request, reference, stack, ask):
    requests = [texts[start : start + per_request] for start in range(0, len(texts), per_request)]
    with ThreadPoolExecutor(NUM_CLIENTS) as clients:

        def served():
            return np.concatenate(list(clients.map(lambda part: ask(stack, part), requests)))

        def rate(work):
            started_at = time.perf_counter()
            work()
            return len(texts) / (time.perf_counter() - started_at)

        difference = np.abs(served() - reference(texts)).max()  # and warms both up
        rounds = [(rate(served), rate(lambda: reference(texts))) for _ in range(NUM_ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = ", ".join(f"{a / b:.2f}" for a, b in rounds)
    print(
        f"{label}, {per_request} a request: {ours:.0f} against {theirs:.0f} texts/s, "
        f"{ours / theirs:.2f} times (rounds: {ratios}); largest difference {difference:.1e}"
    )


def record(embedder, reranker):
    vectors = embedder.encode(samples.TEXTS).astype("<f4")
    recorded = {
        "embeddings": [base64.b64encode(vector.tobytes()).decode() for vector in vectors],
        "scores": reranker.predict(samples.PAIRS).tolist(),
    }
    samples.RECORDED.write_text(json.dumps(recorded, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="write the tests' reference instead")
    parser.add_argument("--passages", type=int, default=64, help="and four times the sentences")
    parser.add_argument("--only", choices=["embed", "score"])
    arguments = parser.parse_args()
    torch.set_num_threads(available_cores())
    embedder = SentenceTransformer(EMBEDDER, device="cpu")
    reranker = CrossEncoder(RERANKER, device="cpu")
    if arguments.record:
        return record(embedder, reranker)

    def predict(texts):
        return reranker.predict([(QUERY, text) for text in texts])

    sentences = make_texts(4 * arguments.passages, 5, 25)
    passages = make_texts(arguments.passages, 40, 100)
    if arguments.only != "score":
        with serving(EMBEDDER) as stack:
            compare("Embedding sentences", sentences, BATCH_SIZE, embedder.encode, stack, embed)
            compare("Embedding sentences", sentences, 1, embedder.encode, stack, embed)
            compare("The same by http.client", sentences, 1, embedder.encode, stack, embed_plainly)
            compare("Embedding passages", passages, BATCH_SIZE, embedder.encode, stack, embed)
    if arguments.only != "embed":
        with serving(RERANKER) as stack:
            compare("Scoring passages", passages, BATCH_SIZE, predict, stack, score)
    return None


if __name__ == "__main__":
    main()
