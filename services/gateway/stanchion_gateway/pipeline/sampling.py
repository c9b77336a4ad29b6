"""Reads how a request wants its tokens drawn."""

from collections.abc import Mapping

from stanchion_gateway.protocols.openai.options import GenerationRequest
from stanchion_gateway.text.codec import Codec
from stanchion_shared.errors import bad_request
from stanchion_shared.wire.sequences import Sampling


def read_sampling(
    request: GenerationRequest,
    defaults: Mapping[str, float],
    codec: Codec,
    num_top_logprobs: int | None,
) -> Sampling:
    """All but the seed. What the request leaves out comes from the model's `defaults`."""

    def choose(name: str, given: float | None, neutral: float) -> float:
        return defaults.get(name, neutral) if given is None else given

    top_k = int(choose("top_k", request.top_k, 0))
    top_p = choose("top_p", request.top_p, 1.0)
    if top_p == 0:  # OpenAI takes this to mean the likeliest token alone
        top_k, top_p = 1, 1.0
    return Sampling(
        temperature=choose("temperature", request.temperature, 1.0),
        top_p=top_p,
        top_k=top_k if 0 < top_k < codec.vocabulary.num_tokens else 0,
        min_p=choose("min_p", request.min_p, 0.0),
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=choose("repetition_penalty", request.repetition_penalty, 1.0),
        logit_bias=_read_logit_bias(request.logit_bias, codec),
        num_top_logprobs=num_top_logprobs,
    )


def _read_logit_bias(given: Mapping[str, float], codec: Codec) -> dict[int, float]:
    biases = {}
    for key, bias in given.items():
        try:
            biases[int(key)] = bias
        except ValueError:
            message = f"The keys of logit_bias must be token ids, got {key[:40]!r}."
            raise bad_request(message, param="logit_bias") from None
    codec.check_token_ids(list(biases), "logit_bias")
    return biases
