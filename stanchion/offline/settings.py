"""The settings of `stanchion batch`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, SecretStr
from pydantic_settings import NoDecode

from stanchion.settings import ServeSettings


class BatchSettings(ServeSettings):
    input_file: Path = Field(description="requests in OpenAI's batch format, one on each line")
    output_file: Path = Field(description="where results go; a run carries on from what is there")
    model: str = Field("", description="a Hugging Face model, a folder or a GGUF file, to run here")
    url: str | None = Field(None, description="a running server to use instead of --model")
    # Never VLLM_API_KEY, which guards a server here and is not meant for the one at --url.
    api_key: Annotated[list[SecretStr], NoDecode] = Field([], description="the key for --url")
