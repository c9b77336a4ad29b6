"""From a worker's vectors to what each route answers."""

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stanchion_gateway.protocols.pooling import (
    EmbeddingRequest,
    EncoderRequest,
    PoolingRequest,
    RerankRequest,
)
from stanchion_shared.wire.cards import EncoderTraits

Vectors = NDArray[np.float32]  # [sequences, width]


def activate(rows: Vectors, request: EncoderRequest, traits: EncoderTraits) -> Vectors:
    if traits.activation is None or not request.use_activation:
        return rows
    if traits.activation == "normalize":
        return _unit(rows)
    sigmoid: Vectors = np.exp(-np.logaddexp(0, -rows))  # in this form nothing overflows
    return sigmoid


def cosines(num_firsts: int, rows: Vectors) -> list[float]:
    """Of the first `num_firsts` rows, one or half of them, with the others."""
    units = _unit(rows)
    similarities: list[float] = (units[:num_firsts] * units[num_firsts:]).sum(axis=1).tolist()
    return similarities


def vectors(request: EmbeddingRequest, traits: EncoderTraits, rows: Vectors) -> dict[str, Any]:
    rows = activate(rows[:, : request.dimensions], request, traits)
    if request.encoding_format == "base64":
        values = [base64.b64encode(row.tobytes()).decode() for row in rows.astype("<f4")]
    else:
        values = rows.tolist()
    kind, key = ("pooling", "data") if isinstance(request, PoolingRequest) else ("embedding",) * 2
    return {"data": [{"object": kind, "index": i, key: value} for i, value in enumerate(values)]}


def scores(values: list[float]) -> dict[str, Any]:
    return {"data": [{"object": "score", "index": i, "score": v} for i, v in enumerate(values)]}


def ranking(request: RerankRequest, values: list[float]) -> dict[str, Any]:
    best_first = sorted(range(len(values)), key=lambda index: -values[index])
    results: list[dict[str, Any]] = [
        {"index": index, "relevance_score": values[index]}
        for index in best_first[: request.top_n or None]
    ]
    if request.return_documents:
        for result in results:
            result["document"] = {"text": request.documents[result["index"]]}
    return {"results": results}


def _unit(rows: Vectors) -> Vectors:
    units: Vectors = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return units
