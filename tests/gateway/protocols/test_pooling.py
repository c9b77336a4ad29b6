"""The two real models and a fake generator, as workers behind one gateway."""

import base64
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.harness.encoder_samples import EMBEDDER, LONG, PAIRS, QUERY, RECORDED, RERANKER, TEXTS
from tests.harness.fleet import FAKE, open_fleet
from tests.harness.servers import MODEL, wait_until
from tests.harness.stack import Process

REFERENCE = json.loads(RECORDED.read_text())
EMBEDDINGS = np.array([np.frombuffer(base64.b64decode(e), "<f4") for e in REFERENCE["embeddings"]])
SCORES = REFERENCE["scores"]
CUT = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with open_fleet(tmp_path_factory.mktemp("encoders"), {"STANCHION_THREADS": "1"}) as fleet:
        fleet.launch("gateway", "--max-prompts", 64, "--api-key", "none")
        fleet.http.headers["authorization"] = "Bearer none"
        fleet.launch("scheduler")
        fleet.launch("worker", env=FAKE)
        fleet.model = RERANKER
        fleet.launch("worker")
        fleet.model = EMBEDDER
        fleet.embedder = fleet.launch("worker")
        for process in fleet.processes:
            fleet.await_ready(process)
        wait_until(lambda: len(fleet.client.models.list().data) == 3, "the models")
        yield fleet


def post(fleet, path, model, status=200, **body):
    response = fleet.http.post(path, json={"model": model, **body})
    assert response.status_code == status, response.text
    return response.json()


def embed(fleet, texts, **fields):
    data = post(fleet, "/v1/embeddings", EMBEDDER, input=texts, **fields)["data"]
    return [item["embedding"] for item in data]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_match_sentence_transformers(fleet, options):
    reply = fleet.client.embeddings.create(model=EMBEDDER, input=TEXTS, extra_body=CUT, **options)
    assert [item.index for item in reply.data] == list(range(len(TEXTS)))
    np.testing.assert_allclose([item.embedding for item in reply.data], EMBEDDINGS, atol=2e-6)


def test_a_batch_line_can_ask_for_an_embedding_or_a_label(fleet, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (
        {"custom_id": url, "url": url, "body": {"model": model, "input": TEXTS[0]}}
        for url, model in (("/v1/embeddings", EMBEDDER), ("/classify", RERANKER))
    )
    source.write_text("\n".join(map(json.dumps, lines)))
    server = "--url", fleet.url, "--api-key", "none"
    command = Process(tmp_path / "log", "batch", source, "-o", output, *server)
    assert command.popen.wait(90) == 0, command.log
    results = map(json.loads, output.read_text().splitlines())
    items = {each["custom_id"]: each["response"]["body"]["data"][0] for each in results}
    np.testing.assert_allclose(items["/v1/embeddings"]["embedding"], EMBEDDINGS[0], atol=2e-6)
    assert items["/classify"]["label"] == "LABEL_0"


@pytest.mark.parametrize("path", ["/score", "/v1/score"])
def test_scores_match_sentence_transformers(fleet, path):
    firsts, seconds = zip(*PAIRS, strict=True)
    data = post(fleet, path, RERANKER, text_1=firsts, text_2=seconds, **CUT)["data"]
    assert [item["score"] for item in data] == pytest.approx(SCORES, abs=1e-4)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_puts_the_best_first(fleet, path):
    documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
    results = post(fleet, path, RERANKER, query=QUERY, documents=documents, top_n=2)["results"]
    assert results == [
        {
            "index": index,
            "relevance_score": pytest.approx(SCORES[index], abs=1e-4),
            "document": {"text": TEXTS[index]},
        }
        for index in (1, 0)
    ]


def test_rerank_cuts_a_long_document_and_says_so(fleet):
    body = {"model": RERANKER, "query": QUERY, "documents": [LONG], "return_documents": False}
    response = fleet.http.post("/v2/rerank", json=body)
    assert "cut to 512 tokens" in response.headers["x-stanchion-warning"]
    [result] = response.json()["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(SCORES[4], abs=1e-4)}
    usage = post(fleet, "/v2/rerank", **body, max_tokens_per_doc=10)["usage"]
    assert usage["total_tokens"] == 7 + 10 + 3


@pytest.mark.parametrize(("num_spaces", "is_read"), [(33_000, True), (1_100_000, False)])
def test_rerank_reads_past_whitespace_or_says_that_it_cut(fleet, num_spaces, is_read):
    documents = [TEXTS[1], " " * num_spaces + TEXTS[1]]
    body = {"model": RERANKER, "query": QUERY, "documents": documents}
    response = fleet.http.post("/v2/rerank", json=body)
    first, second = (result["relevance_score"] for result in response.json()["results"])
    assert (first == second) == is_read
    assert ("x-stanchion-warning" not in response.headers) == is_read


def test_an_embedding_model_scores_by_cosine(fleet):
    data = post(fleet, "/score", EMBEDDER, text_1=TEXTS[0], text_2=TEXTS[1:3])["data"]
    expected = EMBEDDINGS[1:3] @ EMBEDDINGS[0]
    assert [item["score"] for item in data] == pytest.approx(expected, abs=1e-5)


def test_pooling_gives_either_models_output(fleet):
    [item] = post(fleet, "/pooling", EMBEDDER, input=TEXTS[0], normalize=False)["data"]
    length = np.linalg.norm(item["data"])
    assert length > 2
    np.testing.assert_allclose(item["data"] / length, EMBEDDINGS[0], atol=2e-6)
    [item] = post(fleet, "/pooling", RERANKER, input=TEXTS[0])["data"]
    assert len(item["data"]) == 1


def test_classify_answers_as_vllm_does(fleet):
    [[logit]] = (x["data"] for x in post(fleet, "/pooling", RERANKER, input=TEXTS[0])["data"])
    reply = post(fleet, "/classify", RERANKER, input=TEXTS[0])
    assert reply.pop("id").startswith("classify-")
    probs = [pytest.approx(1 / (1 + np.exp(-logit)))]
    counts = {"prompt_tokens": 10, "total_tokens": 10, "completion_tokens": 0}
    assert reply == {
        "object": "list",
        "created": reply["created"],
        "model": RERANKER,
        "data": [{"index": 0, "label": "LABEL_0", "probs": probs, "num_classes": 1}],
        "usage": counts | {"prompt_tokens_details": None},
    }


def test_token_ids_give_what_their_text_gives(fleet):
    token_ids = post(fleet, "/tokenize", EMBEDDER, prompt=TEXTS[0])["tokens"]
    reply = post(fleet, "/v1/embeddings", EMBEDDER, input=token_ids)
    assert reply["usage"] == {"prompt_tokens": len(token_ids), "total_tokens": len(token_ids)}
    assert [reply["data"][0]["embedding"]] * 2 == embed(fleet, [token_ids] * 2)
    assert [reply["data"][0]["embedding"]] == embed(fleet, TEXTS[0])


CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("path", "model", "body", "words"),
    [
        ("/v1/chat/completions", EMBEDDER, CHAT, "cannot generate text. It is an embedding model"),
        ("/v1/completions", RERANKER, {"prompt": "Hi"}, "cannot generate text. It is a reranking"),
        ("/v1/responses", EMBEDDER, {"input": "Hi"}, "cannot generate text"),
        ("/v1/embeddings", MODEL, {"input": "Hi"}, "cannot make embeddings. It is a text gen"),
        ("/v1/embeddings", RERANKER, {"input": "Hi"}, "cannot make embeddings. It is a reranking"),
        ("/pooling", MODEL, {"input": "Hi"}, "cannot pool"),
        ("/pooling", EMBEDDER, {"input": "Hi", "task": "classify"}, "cannot classify"),
        ("/classify", EMBEDDER, {"input": "Hi"}, "cannot classify texts. It is an embedding"),
        ("/score", MODEL, {"text_1": "a", "text_2": "b"}, "cannot score or rerank"),
        ("/rerank", MODEL, {"query": "a", "documents": ["b"]}, "cannot score or rerank"),
    ],
)
def test_a_model_says_what_it_cannot_do(fleet, path, model, body, words):
    error = post(fleet, path, model, 400, **body)["error"]
    assert error["code"] == "unsupported_task"
    assert words in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {}, "input is required"),
        ("/v1/embeddings", {"input": []}, "input is empty"),
        ("/v1/embeddings", {"input": [[]]}, "input[0] has no tokens"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input[1] must"),
        ("/v1/embeddings", {"input": [30522]}, "from 0 to 30521, got 30522"),
        ("/v1/embeddings", {"input": ["a"] * 65}, "at most 64 items"),
        ("/v1/embeddings", {"input": ["a", LONG]}, "256 tokens. input[1] is too long"),
        ("/v1/embeddings", {"input": "a" * 100_000}, "100000 characters"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "dimensions must be 384"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, "encoding_format must"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "2 special tokens"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 257}, "at most the context"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "as many as text_2 (3), got 2"),
        ("/rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0] must"),
    ],
)
def test_bad_input_is_refused_by_name(fleet, path, body, words):
    assert words in post(fleet, path, EMBEDDER, 400, **body)["error"]["message"]


def test_a_key_is_needed(fleet):
    response = fleet.http.post("/v1/embeddings", json={}, headers={"authorization": "Bearer no"})
    assert response.status_code == 401


def test_a_killed_engine_costs_only_a_pause(fleet):
    texts = [f"Text number {number}" for number in range(8)]
    expected = embed(fleet, texts)
    [engine] = fleet.embedder.engines()
    engine.send_signal(signal.SIGSTOP)  # so that the requests are in its hands when it dies

    def is_holding_all():
        return fleet.gauge(fleet.embedder, "stanchion_worker_sequences") == len(texts)

    with ThreadPoolExecutor(len(texts)) as clients:
        replies = [clients.submit(embed, fleet, text) for text in texts]
        wait_until(is_holding_all, "the worker to take the requests")
        engine.kill()
        assert [reply.result()[0] for reply in replies] == expected
    assert fleet.metric("stanchion_failovers_total", reason="worker_lost") == len(texts)
