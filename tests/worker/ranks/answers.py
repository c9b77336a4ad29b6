"""What the tests of served groups serve, and ask."""

import json

from tests.architectures import write_model
from tests.gateway.tokenizer_definitions import sentencepiece_assets
from tests.quantised import write_msmodelslim
from tests.worker.backends.stepping import logits_of

STREAMS = [
    {"seed": 1, "temperature": 0.9, "max_tokens": 100, "ignore_eos": True},
    {"seed": 2, "n": 2, "frequency_penalty": 0.7, "max_tokens": 100, "ignore_eos": True},
]
PROMPT = list(range(100, 140))
RANK_PROCESS = "rank_process"
END_TOKEN_IDS = [0, 2]
# Random weights would never close a string. A byte's token is three after its value.
CLOSING_BIAS = {3 + byte: 30.0 for byte in b'"]'}


def write_w8a8_deepseek(parent):
    """Its logits are wider than its SentencePiece vocabulary, and it has two end tokens."""
    source, assets = write_model(parent / "source", "deepseek_v3"), sentencepiece_assets()
    (source / "tokenizer.json").write_text(assets.tokenizer_json)
    (source / "chat_template.jinja").write_text(assets.chat_templates["default"])
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": END_TOKEN_IDS}))
    return write_msmodelslim(source, parent / "w8a8")


def prompt_logprobs(stack):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    [choice] = stack.http.post("/v1/completions", json=body).json()["choices"]
    return choice["logprobs"]["token_logprobs"][1:]


def logprobs_from(runner):
    logprobs = logits_of(runner, PROMPT).log_softmax(1)
    return logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
