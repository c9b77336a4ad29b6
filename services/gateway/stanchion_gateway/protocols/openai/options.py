"""The fields that every request for generated text has, and the task that they make."""

from functools import partial
from typing import Annotated, ClassVar, Literal, cast

from pydantic import Field, field_validator

from stanchion_gateway.pipeline.tasks import GenerationTask, Prompt
from stanchion_gateway.protocols.adapter import Body
from stanchion_gateway.protocols.openai.constraints import ConstraintFields
from stanchion_gateway.protocols.validation import (
    FAIL_FAST,
    NUMERIC,
    Count,
    PositiveCount,
    Shape,
    Texts,
    TokenIds,
    Unsupported,
    unsupported_field,
)
from stanchion_shared.errors import bad_request

Penalty = Annotated[float, Field(ge=-2, le=2), NUMERIC]
Bias = Annotated[float, Field(ge=-100, le=100), NUMERIC]
Probability = Annotated[float, Field(ge=0, le=1), NUMERIC]
Prompts = str | Texts | TokenIds | Annotated[list[TokenIds], FAIL_FAST]


def split_prompts(given: Prompts) -> list[Prompt]:
    is_one = isinstance(given, str) or (given and isinstance(given[0], int))
    return cast(list[Prompt], [given] if is_one else given)


def synonyms_with(max_tokens: str, *others: str) -> dict[str, str]:
    """For a body whose limit on tokens has that name, and also answers to the others."""
    limits = ("max_new_tokens", "max_gen_len", "n_predict", "num_predict", *others)
    rest = {"min_new_tokens": "min_tokens", "stop_sequences": "stop"}
    return dict.fromkeys(limits, max_tokens) | rest


class StreamOptions(Shape):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ModelRequest(Body):
    unsupported: ClassVar[dict[str, Unsupported]] = {
        "extra_body": Unsupported(
            "put its fields at the top of the body, as the openai client does"
        )
    }

    model: str | None = Field(None, description="May be left out if one model is served.")


class GenerationRequest(ConstraintFields, ModelRequest):
    synonyms: ClassVar[dict[str, str]] = synonyms_with("max_tokens", "max_output_tokens")
    unsupported: ClassVar[dict[str, Unsupported]] = ModelRequest.unsupported | {
        **dict.fromkeys(
            ("generation_config", "options", "parameters", "sampling_params"),
            Unsupported("put its fields at the top of the body, under the names in /docs"),
        ),
        **dict.fromkeys(
            ("format", "guided_decoding", "guided_json_object", "response_schema", "schema"),
            Unsupported("use response_format or structured_outputs"),
        ),
        **dict.fromkeys(
            ("instructions", "system", "system_prompt"),
            Unsupported('send a message with the role "system" to /v1/chat/completions'),
        ),
        **dict.fromkeys(("choice", "choices"), Unsupported("use structured_outputs.choice")),
        **dict.fromkeys(("stop_regex", "stop_words"), Unsupported("use stop")),
        "allowed_token_ids": Unsupported("use structured_outputs.choice or logit_bias"),
        "bad_words": Unsupported("use logit_bias"),
        "best_of": Unsupported("ask for n choices with logprobs and pick one", (1,)),
        "guided_whitespace_pattern": Unsupported("whitespace in JSON is always bounded"),
        "include_reasoning": Unsupported(
            "ignore reasoning_content", (True,), counts_when_empty=True
        ),
        "logits_processors": Unsupported("use logit_bias or structured_outputs"),
        "logprob_token_ids": Unsupported(
            "ask for the likeliest tokens with logprobs, or score a text with echo"
        ),
        "lora_request": Unsupported("merge the LoRA adapter into the model and serve that"),
        "max_length": Unsupported("use max_tokens, which does not count the prompt"),
        "prompt_embeds": Unsupported("send text or token ids"),
        "text": Unsupported("use response_format, or send this request to /v1/responses"),
        "thinking_token_budget": Unsupported("use max_tokens", counts_when_empty=True),
        "use_beam_search": Unsupported("sample n choices instead"),
    }

    n: PositiveCount = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), NUMERIC] | None = None
    temperature: Annotated[float, Field(ge=0, le=2), NUMERIC] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1), NUMERIC] | None = None
    min_p: Probability | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NUMERIC] | None = None
    logit_bias: Annotated[dict[str, Bias], FAIL_FAST] = Field({})

    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: str | Texts = Field([])
    stop_token_ids: TokenIds = Field([])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: PositiveCount | Literal[-1] | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = Field(None, description="Refused; use echo with logprobs.")
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = ""

    @field_validator("prompt_logprobs")
    @classmethod
    def _refuse_prompt_logprobs(cls, _: int | None) -> None:
        # Not among `unsupported`, since 0 asks for something here.
        raise unsupported_field("prompt_logprobs", "use echo with logprobs on /v1/completions")

    def _task(self, max_depth: int) -> partial[GenerationTask]:
        """Each protocol adds the prompt, and what it has fields of its own for."""
        return partial(
            GenerationTask,
            model=self.model,
            constraint=self.constraint(max_depth),
            n=self.n,
            seed=self.seed,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            is_streamed=self.stream,
        )


def _token_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        message = f"The keys of logit_bias must be token ids, got {key[:40]!r}."
        raise bad_request(message, param="logit_bias") from None
