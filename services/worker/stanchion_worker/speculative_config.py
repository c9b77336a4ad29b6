"""The JSON of `--speculative-config`, with vLLM's keys."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from stanchion_shared.errors import StartupError
from stanchion_worker.runner import Quantization

Method = Literal["draft_model", "ngram", "mtp"]

_FLAG = "--speculative-config"
_KEYS_OF_ONE_METHOD: dict[str, Method] = {
    "revision": "draft_model",
    "quantization": "draft_model",
    "max_model_len": "draft_model",
    "prompt_lookup_min": "ngram",
    "prompt_lookup_max": "ngram",
}


class SpeculativeConfig(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    method: Method
    model: str | None = Field(None, min_length=1)  # set with `draft_model`, and only then
    num_speculative_tokens: int | None = Field(None, ge=1, le=64)  # the most in one draft
    revision: str | None = None
    quantization: Literal[Quantization, "none"] | None = None  # None: what is fastest
    max_model_len: int | None = Field(None, ge=2)
    draft_tensor_parallel_size: Literal[1] | None = None
    prompt_lookup_min: int | None = Field(None, ge=1)
    prompt_lookup_max: int | None = Field(None, ge=1)

    @classmethod
    def read(cls, given: object) -> Self:
        """From JSON text, or from what it holds."""
        if isinstance(given, str):
            try:
                given = json.loads(given)
            except json.JSONDecodeError as error:
                raise StartupError(f"{_FLAG} is not JSON: {error}") from None
        if not isinstance(given, Mapping):
            raise StartupError(f"{_FLAG} must be a JSON object, got {given!r}")
        fields = {key: value for key, value in given.items() if value is not None}
        if unknown := sorted(map(str, fields.keys() - cls.model_fields.keys())):
            raise StartupError(
                f"{_FLAG} cannot set {', '.join(unknown)}; it can set {', '.join(cls.model_fields)}"
            )
        try:
            return cls.model_validate(_with_method(fields))
        except ValidationError as error:
            first = error.errors()[0]
            key = first["loc"][0]
            raise StartupError(f"{_FLAG}: {key}: {first['msg']}, got {first['input']!r}") from None

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.method == "draft_model" and self.model is None:
            raise StartupError(f"{_FLAG} needs a model for the method draft_model")
        if self.method != "draft_model" and self.model is not None:
            raise StartupError(
                f"{_FLAG} takes no model for the method {self.method}, got {self.model!r}"
            )
        for key, method in _KEYS_OF_ONE_METHOD.items():
            if getattr(self, key) is not None and self.method != method:
                raise StartupError(f"{_FLAG}: {key} is for the method {method}, not {self.method}")
        shortest, longest = self.prompt_lookup_min, self.prompt_lookup_max
        if shortest and longest and shortest > longest:
            raise StartupError(
                f"{_FLAG}: prompt_lookup_min must be at most prompt_lookup_max ({longest}), "
                f"got {shortest}"
            )
        return self


def _with_method(fields: dict[str, Any]) -> dict[str, Any]:
    """vLLM has a name for each family's multi-token layers, and takes `ngram` as a model too."""
    names_ngram = fields.get("model") in ("ngram", "[ngram]")
    if names_ngram and fields.setdefault("method", "ngram") in ("ngram", "ngram_gpu"):
        del fields["model"]
    if not fields.keys() & {"method", "model"}:
        raise StartupError(f'{_FLAG} needs a draft "model", or a "method" of ngram or mtp')
    method = fields.setdefault("method", "draft_model")
    if isinstance(method, str) and method.endswith("_mtp"):
        fields["method"] = "mtp"
    elif method == "ngram_gpu":
        fields["method"] = "ngram"
    return fields
