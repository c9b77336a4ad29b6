"""The fields that every request for generated text has, and the task that they make."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stanchion_gateway.field_errors import bad_field
from stanchion_gateway.pipeline.tasks import GenerationTask
from stanchion_gateway.protocols import shapes
from stanchion_gateway.protocols.adapter import Body
from stanchion_gateway.protocols.openai.constraints import ConstraintFields
from stanchion_gateway.protocols.shapes import NUMERIC, Count, PositiveCount, Shape, Unsupported
from stanchion_shared.errors import bad_request

Penalty = Annotated[float, Field(ge=-2, le=2), NUMERIC]
Bias = Annotated[float, Field(ge=-100, le=100), NUMERIC]
Probability = Annotated[float, Field(ge=0, le=1), NUMERIC]


def synonyms_with(max_tokens: str, *others: str) -> dict[str, str]:
    """For a body whose limit on tokens has that name, and also answers to the others."""
    limits = ("max_new_tokens", "max_gen_len", "n_predict", "num_predict", *others)
    rest = {"min_new_tokens": "min_tokens", "stop_sequences": "stop"}
    return dict.fromkeys(limits, max_tokens) | rest


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    unsupported: ClassVar[shapes.Refusals] = {
        "extra_body": "put its fields at the top of the body, as the openai client does"
    }

    model: str | None = Field(None, description="May be left out if one model is served.")


class SamplingFields(Shape):
    temperature: Annotated[float, Field(ge=0, le=2), NUMERIC] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1), NUMERIC] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NUMERIC] | None = None


class _TaskFields(Shape):
    """Those that a task takes as they are."""

    n: PositiveCount = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), NUMERIC] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: shapes.TokenIds = Field([])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = False
    truncate_prompt_tokens: PositiveCount | Literal[-1] | None = None
    cache_salt: str = ""
    allowed_token_ids: shapes.TokenIds | None = None
    bad_words: shapes.Texts = Field([])
    thinking_token_budget: Annotated[int, Field(ge=-1), NUMERIC] = -1
    include_reasoning: bool = True


class GenerationRequest(SamplingFields, _TaskFields, ConstraintFields, ModelRequest):
    synonyms = synonyms_with("max_tokens", "max_output_tokens")
    unsupported = ModelRequest.unsupported | {
        **dict.fromkeys(
            ("generation_config", "options", "parameters", "sampling_params"),
            "put its fields at the top of the body, under the names in /docs",
        ),
        **dict.fromkeys(
            ("format", "guided_decoding", "guided_json_object", "response_schema", "schema"),
            "use response_format or structured_outputs",
        ),
        **dict.fromkeys(
            ("instructions", "system", "system_prompt"),
            'send a message with the role "system" to /v1/chat/completions',
        ),
        **dict.fromkeys(("choice", "choices"), "use structured_outputs.choice"),
        **dict.fromkeys(("stop_regex", "stop_words"), "use stop"),
        **dict.fromkeys(("image_data", "images"), "send a chat with parts of type image_url"),
        "best_of": Unsupported("ask for n choices with logprobs and pick one", (1,)),
        "guided_whitespace_pattern": "whitespace in JSON is always bounded",
        "logits_processors": "use logit_bias or structured_outputs",
        "logprob_token_ids": (
            "ask for the likeliest tokens with logprobs, or score a text with echo"
        ),
        "lora_request": "give the name of the adapter as the model",
        "max_length": "use max_tokens, which does not count the prompt",
        "prompt_embeds": "send text or token ids",
        "text": "use response_format, or send this request to /v1/responses",
        "truncation_side": Unsupported("a prompt is cut from its start", ("left",)),
        "use_beam_search": "sample n choices instead",
    }

    logit_bias: Annotated[dict[str, Bias], shapes.FAIL_FAST] = Field({})

    stop: str | shapes.Texts = Field([])
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def _task(self, max_depth: int, **own: Any) -> GenerationTask:
        """`own` is the prompt, and whatever else the protocol has fields of its own for."""
        if self.stream and self.prompt_logprobs:
            raise bad_field("prompt_logprobs", "cannot be streamed; set stream to false")
        sampling = {name: getattr(self, name) for name in SamplingFields.model_fields}
        return GenerationTask(
            **{name: getattr(self, name) for name in _TaskFields.model_fields},
            model=self.model,
            sampling={name: value for name, value in sampling.items() if value is not None},
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            constraint=self.constraint(max_depth),
            prompt_logprobs=None if self.stream else self.prompt_logprobs,
            is_streamed=self.stream,
            **own,
        )


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        message = f"The keys of logit_bias must be token ids, got {key[:40]!r}."
        raise bad_request(message, param="logit_bias") from None
