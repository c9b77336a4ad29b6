"""The routes of encoders: OpenAI's to embed, vLLM's to score, Jina's and Cohere's to rank."""

import base64
import time
from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from stanchion_gateway.pipeline.encoder_plan import EncoderPlan, Vectors
from stanchion_gateway.pipeline.tasks import PoolingTask, ScoreTask
from stanchion_gateway.protocols import shapes
from stanchion_gateway.protocols.adapter import Encode, Endpoint, Json
from stanchion_gateway.protocols.openai.options import ModelRequest
from stanchion_gateway.protocols.shapes import Count, PositiveCount, Texts, Unsupported


def _text_of(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


Document = Annotated[str, BeforeValidator(_text_of)]  # Jina and Cohere also take {"text": ...}


class EncoderRequest(ModelRequest):
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = Field(
        None, description="Keeps each input's first tokens; -1 keeps what fits."
    )
    use_activation: bool = Field(
        True,
        validation_alias=AliasChoices("use_activation", "activation", "normalize"),
        description="False leaves out the model's own normalisation or sigmoid.",
    )

    @abstractmethod
    def _results(self, rows: Vectors) -> Json: ...

    def _common(self, operation: str) -> tuple[str | None, str, int | None, bool]:
        """The fields that both kinds of task begin with."""
        return self.model, operation, self.truncate_prompt_tokens, self.use_activation

    def _write(self, request_id: str, plan: EncoderPlan, rows: Vectors) -> Json:
        head = {"id": request_id, "object": "list", "created": int(time.time())}
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), plan.num_tokens)
        return {**head, "model": plan.card.model, **self._results(rows), "usage": usage}


class EmbeddingRequest(EncoderRequest):
    unsupported = ModelRequest.unsupported | {
        "messages": "send the text as input",
        "embed_dtype": Unsupported("vectors are float32", ("float32",)),
        "endianness": Unsupported("vectors are little-endian", ("little", "native")),
    }

    input: shapes.Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    add_special_tokens: bool = True

    def translate(self, max_depth: int) -> Encode:
        return self._pool("embeddings", "embed")

    def _pool(self, operation: str, work: Literal["embed", "classify", "pool"]) -> Encode:
        task = PoolingTask(
            *self._common(operation),
            work=work,
            inputs=shapes.split_prompts(self.input),
            dimensions=self.dimensions,
            add_special_tokens=self.add_special_tokens,
        )
        return Encode(task, self._write)

    def _results(self, rows: Vectors, kind: str = "embedding", key: str = "embedding") -> Json:
        if self.encoding_format == "base64":
            values = [base64.b64encode(row.tobytes()).decode() for row in rows.astype("<f4")]
        else:
            values = rows.tolist()
        return _listed(kind, key, values)


class PoolingRequest(EmbeddingRequest):
    task: Literal["embed", "classify", "score"] | None = None

    def translate(self, max_depth: int) -> Encode:
        return self._pool("pooling", "classify" if self.task == "score" else self.task or "pool")

    def _results(self, rows: Vectors, kind: str = "pooling", key: str = "data") -> Json:
        return super()._results(rows, kind, key)


class ScoreRequest(EncoderRequest):
    text_1: str | Texts = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: str | Texts = Field(validation_alias=AliasChoices("text_2", "documents"))

    def translate(self, max_depth: int) -> Encode:
        firsts, seconds = ([t] if isinstance(t, str) else t for t in (self.text_1, self.text_2))
        names = "text_1", "text_2"
        task = ScoreTask(*self._common("score"), firsts=firsts, seconds=seconds, names=names)
        return Encode(task, self._write)

    def _results(self, rows: Vectors) -> Json:
        return _listed("score", "score", rows[:, 0].tolist())


class RerankRequest(EncoderRequest):
    unsupported = ModelRequest.unsupported | {
        "rank_fields": Unsupported("send each document as one text", (["text"],)),
        "max_chunks_per_doc": Unsupported("split long documents before sending them", (1,)),
    }

    query: Document
    documents: Annotated[list[Document], shapes.FAIL_FAST]
    top_n: Count = Field(0, description="0 returns every document.")
    return_documents: bool = True
    max_tokens_per_doc: PositiveCount | None = None

    def translate(self, max_depth: int) -> Encode:
        task = ScoreTask(
            *self._common("rerank"),
            firsts=[self.query],
            seconds=self.documents,
            names=("query", "documents"),
            max_second_tokens=self.max_tokens_per_doc,
            cuts_unasked=True,  # as Jina and Cohere do, so their clients have no way to ask
        )
        return Encode(task, self._write)

    def _results(self, rows: Vectors) -> Json:
        best_first = sorted(enumerate(rows[:, 0].tolist()), key=lambda scored: -scored[1])
        results = [{"index": i, "relevance_score": s} for i, s in best_first[: self.top_n or None]]
        if self.return_documents:
            for result in results:
                result["document"] = {"text": self.documents[result["index"]]}
        return {"results": results}


def _listed(kind: str, key: str, values: list[Any]) -> Json:
    return {"data": [{"object": kind, "index": i, key: value} for i, value in enumerate(values)]}


_TAG = "Embeddings and reranking"
_POOLS = "Any encoder's output for each input: an embedding, or a value for each label."
_SCORES = "A cross-encoder's score for each pair, or the cosine of an embedding model's vectors."
_RANKS = "The documents by their score against the query, best first."
ENDPOINTS = (
    Endpoint("embeddings", ["/v1/embeddings"], [EmbeddingRequest], tag=_TAG, in_batches=True),
    Endpoint("pooling", ["/pooling"], [PoolingRequest], _POOLS, _TAG),
    Endpoint("score", ["/v1/score", "/score"], [ScoreRequest], _SCORES, _TAG),
    Endpoint("rerank", ["/v2/rerank", "/v1/rerank", "/rerank"], [RerankRequest], _RANKS, _TAG),
)
