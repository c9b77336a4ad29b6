"""Models that pool, started by the command and compared with transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.gateway.protocols.test_decoder_pooling import AS_IN_VLLM, margins, written
from tests.harness.encoder_samples import QUERY, TEXTS
from tests.harness.stack import Stack
from tests.pooling_checkpoints import INSTRUCTION, write_reranker

CUT = {"truncate_prompt_tokens": -1}


@pytest.mark.parametrize(
    "split", ["-tp=1", *(pytest.param(x, marks=pytest.mark.slow) for x in ("-tp=2", "-pp=2"))]
)
def test_a_causal_model_reranks_with_vllms_flags_and_reuses_the_query(tmp_path, split):
    folder = write_reranker(tmp_path / "model")
    body = {"query": QUERY, "documents": TEXTS[:4], "instruction": INSTRUCTION}
    with Stack(tmp_path, model=folder) as stack:
        stack.serve(
            *("--runner", "pooling", "--hf_overrides", json.dumps(AS_IN_VLLM)),
            *("--chat-template", folder / "chat_template.jinja"),
            *(split, "--threads", 1),
            *("--kv-cache-memory", "16MiB", "--kv-cache-dtype", "float32", "--dtype", "float32"),
        )
        cold, cached = (stack.http.post("/v1/rerank", json=body).json() for _ in range(2))
    scores = {result["index"]: result["relevance_score"] for result in cold["results"]}
    expected = margins(folder, [written(text) for text in TEXTS[:4]]).sigmoid()
    assert scores == pytest.approx(dict(enumerate(expected.tolist())), abs=1e-5)
    assert cached["results"] == cold["results"]
    hits = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (cold, cached)]
    assert hits[0] > 3 * 50
    assert hits[1] == cold["usage"]["prompt_tokens"] - 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "length"),
    [("sentence-transformers/all-mpnet-base-v2", 384), ("answerdotai/ModernBERT-base", 8192)],
)
@torch.inference_mode()
def test_a_published_encoder_embeds_as_transformers_does(tmp_path, name, length):
    with Stack(tmp_path, model=name) as stack:
        stack.serve()
        body = {"input": TEXTS, "use_activation": False, **CUT}
        data = stack.http.post("/v1/embeddings", json=body).json()["data"]
    model = transformers.AutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text, item in zip(TEXTS, data, strict=True):
        inputs = tokenizer(text, truncation=True, max_length=length, return_tensors="pt")
        np.testing.assert_allclose(item["embedding"], model(**inputs)[0][0].mean(0), atol=1e-4)


@pytest.mark.slow
def test_a_published_classifier_without_a_tokenizer_file_labels_as_transformers_does(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["I loved it!", "What a dull film.", *TEXTS]
    with Stack(tmp_path, model=name) as stack:
        stack.serve()
        data = stack.http.post("/classify", json={"input": texts, **CUT}).json()["data"]
    expected = transformers.pipeline("text-classification", name)(texts, truncation=True)
    assert [item["label"] for item in data[:2]] == ["POSITIVE", "NEGATIVE"]
    assert [
        {"label": x["label"], "score": pytest.approx(max(x["probs"]), abs=1e-5)} for x in data
    ] == expected
