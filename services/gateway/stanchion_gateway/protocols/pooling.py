"""The shapes of requests: OpenAI's to embed, vLLM's to score, Jina's and Cohere's to rank."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt

from stanchion_gateway.protocols.openai.options import (
    FAIL_FAST,
    Count,
    ModelRequest,
    PositiveCount,
    Texts,
    TokenIds,
    Unsupported,
)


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


class EmbeddingRequest(EncoderRequest):
    unsupported: ClassVar[dict[str, Unsupported]] = ModelRequest.unsupported | {
        "messages": Unsupported("send the text as input"),
        "embed_dtype": Unsupported("vectors are float32", ("float32",)),
        "endianness": Unsupported("vectors are little-endian", ("little", "native")),
    }

    input: str | Texts | TokenIds | Annotated[list[TokenIds], FAIL_FAST]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    add_special_tokens: bool = True


class PoolingRequest(EmbeddingRequest):
    task: Literal["embed", "classify", "score"] | None = None


class ScoreRequest(EncoderRequest):
    text_1: str | Texts = Field(validation_alias=AliasChoices("text_1", "queries"))
    text_2: str | Texts = Field(validation_alias=AliasChoices("text_2", "documents"))


class RerankRequest(EncoderRequest):
    unsupported: ClassVar[dict[str, Unsupported]] = ModelRequest.unsupported | {
        "rank_fields": Unsupported("send each document as one text", (["text"],)),
        "max_chunks_per_doc": Unsupported("split long documents before sending them", (1,)),
    }

    query: Document
    documents: Annotated[list[Document], FAIL_FAST]
    top_n: Count = Field(0, description="0 returns every document.")
    return_documents: bool = True
    max_tokens_per_doc: PositiveCount | None = None
