"""What the tests of served groups ask."""

import pytest

from tests.worker.backends.stepping import load, logits_of

STREAMS = [
    {"seed": 1, "temperature": 0.9, "max_tokens": 200, "ignore_eos": True},
    {"seed": 2, "n": 2, "frequency_penalty": 0.7, "max_tokens": 200, "ignore_eos": True},
]
PROMPT = list(range(100, 140))
RANK_PROCESS = "rank_process"


def prompt_logprobs(stack):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    [choice] = stack.http.post("/v1/completions", json=body).json()["choices"]
    return choice["logprobs"]["token_logprobs"][1:]


def as_one_rank_gives(folder):
    logprobs = logits_of(load("cpu", folder), PROMPT).log_softmax(1)
    return pytest.approx(logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), abs=1e-3)
