"""The request bodies that /docs fills in, each for the served models that can answer it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stanchion_gateway.protocols.adapter import Json
from stanchion_shared.wire.cards import Card

Kind = Literal["generator", "embedder", "reranker", "classifier", "speech"]


class Examples(NamedTuple):
    kinds: Sequence[Kind]  # of the models that can answer, the most fitting first
    bodies: dict[str, Json]  # by title, and without `model`


_QUESTION = "What is the capital of France?"
_TEXTS = ["Paris is the capital of France.", "Tides follow the moon."]
_MESSAGES = {"messages": [{"role": "user", "content": _QUESTION}]}
_CHAT = {**_MESSAGES, "max_tokens": 64}
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}},
    "required": ["city"],
    "additionalProperties": False,
}
_AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _CITY}}
_TOOL_CALL = {
    "messages": [{"role": "user", "content": "What is the weather in Paris?"}],
    "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": _CITY}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 128,
}

_GENERATORS: Sequence[Kind] = ("generator",)
_SCORERS: Sequence[Kind] = ("reranker", "embedder")
_ENCODERS: Sequence[Kind] = ("embedder", "reranker", "classifier")
_ALL = (*_GENERATORS, *_ENCODERS, "speech")

EXAMPLES = {  # by the endpoint's name
    "chat_completions": Examples(
        _GENERATORS,
        {
            "A question": _CHAT,
            "An answer in JSON": {**_CHAT, "response_format": _AS_JSON},
            "A tool call": _TOOL_CALL,
        },
    ),
    "completions": Examples(
        _GENERATORS, {"A prompt": {"prompt": "The capital of France is", "max_tokens": 16}}
    ),
    "responses": Examples(
        _GENERATORS, {"A question": {"input": _QUESTION, "max_output_tokens": 64}}
    ),
    "messages": Examples(_GENERATORS, {"A question": _CHAT}),
    "count_tokens": Examples(_GENERATORS, {"A question": _MESSAGES}),
    "invocations": Examples(_GENERATORS, {"A question": _CHAT}),
    "tokenize": Examples(_ALL, {"A text": {"prompt": _QUESTION, "return_token_strs": True}}),
    "detokenize": Examples(_ALL, {"Three tokens": {"tokens": [40, 41, 42]}}),
    "embeddings": Examples(("embedder",), {"Two texts": {"input": _TEXTS}}),
    "pooling": Examples(_ENCODERS, {"Two texts": {"input": _TEXTS}}),
    "classify": Examples(("classifier", "reranker"), {"Two texts": {"input": _TEXTS}}),
    "score": Examples(_SCORERS, {"Two pairs": {"text_1": _QUESTION, "text_2": _TEXTS}}),
    "transcribe": Examples(("speech",), {"A recording": {"response_format": "json"}}),
    "translate": Examples(("speech",), {"Into English": {"response_format": "json"}}),
    "rerank": Examples(_SCORERS, {"Two documents": {"query": _QUESTION, "documents": _TEXTS}}),
}
OTHER_EXAMPLES = {  # by path, for the routes that take no task
    "/v1/batches": {"input_file_id": "THE ID OF AN UPLOAD", "endpoint": "/v1/chat/completions"},
    "/admin/models": {"model": "sentence-transformers/all-MiniLM-L6-v2"},
    "/v1/load_lora_adapter": {"lora_name": "sql", "lora_path": "/adapters/sql"},
    "/v1/unload_lora_adapter": {"lora_name": "sql"},
}


def for_models(examples: Examples, cards: Sequence[Card] | None) -> Json:
    """OpenAPI's `examples`, of which /docs fills in the first. A stranger is shown no `cards`."""
    if cards is None:
        return {title: {"value": body} for title, body in examples.bodies.items()}
    cards = sorted(cards, key=lambda card: card.model)
    models = [card.model for kind in examples.kinds for card in cards if _kind_of(card) == kind]
    if not models:
        bodies = examples.bodies.items()
        return {f"{title} (no model here can do this)": {"value": body} for title, body in bodies}
    return {
        f"{title}, for {model}": {"value": {"model": model, **body}}
        for model in models
        for title, body in examples.bodies.items()
    }


def _kind_of(card: Card) -> Kind:
    if card.speech:
        return "speech"
    if card.encoder is None:
        return "generator"
    if card.encoder.task == "embed":
        return "embedder"
    return "reranker" if card.encoder.width == 1 else "classifier"
