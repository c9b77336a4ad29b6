"""The two kinds of request that workloads are made of."""

import random
from dataclasses import dataclass
from typing import Any

# Ordinary tokens in every common vocabulary: special ones lie below or above.
_TOKEN_IDS = range(1_000, 30_000)

# Each server has defaults of its own, or takes them from the model, so all are stated.
# Most have no seed, since vLLM samples seeded requests on a slower path.
_COMMON_FIELDS = {
    "temperature": 0.8,
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,  # llama.cpp's name for it
    "stream": True,
    "stream_options": {"include_usage": True},
}


@dataclass(frozen=True)
class Request:
    path: str
    fields: dict[str, Any]
    # What `usage` must show for the server to have done the same work as the others.
    min_prompt_tokens: int = 1
    min_output_tokens: int = 1


def random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(_TOKEN_IDS, k=count)


def completion(prompt: list[int], num_output_tokens: int, **fields: Any) -> Request:
    own_fields = {
        "prompt": prompt,
        "max_tokens": num_output_tokens,
        "ignore_eos": True,
        # Otherwise an ignored end of turn has no text, and looks like a pause.
        "skip_special_tokens": False,
    }
    return Request(
        "/v1/completions", _COMMON_FIELDS | own_fields | fields, len(prompt), num_output_tokens
    )


def chat(messages: list[dict[str, str]], max_tokens: int, **fields: Any) -> Request:
    own_fields = {"messages": messages, "max_tokens": max_tokens}
    return Request("/v1/chat/completions", _COMMON_FIELDS | own_fields | fields)
