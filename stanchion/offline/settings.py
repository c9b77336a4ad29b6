"""The settings of `stanchion batch`."""

from pathlib import Path

from pydantic import Field

from stanchion.settings import ServeSettings


class BatchSettings(ServeSettings):
    input_file: Path = Field(description="requests in OpenAI's batch format, one on each line")
    output_file: Path = Field(description="where results go; a run carries on from what is there")
    model: str = Field("", description="a Hugging Face model name or a folder, to run here")
    url: str | None = Field(None, description="a running server to use instead of --model")
