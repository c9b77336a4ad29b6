"""The scheduler's settings."""

from pydantic import Field

from stanchion_shared.settings import ServiceSettings


class SchedulerSettings(ServiceSettings):
    max_queued_tokens: int = Field(
        1_000_000, ge=1, description="tokens that one API key may have queued for one model"
    )
