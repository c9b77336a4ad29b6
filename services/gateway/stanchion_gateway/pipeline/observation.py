"""What the routes learn about the request in hand, kept for its span, count and log line."""

from contextvars import ContextVar
from dataclasses import dataclass

from stanchion_gateway.pipeline.encoder_plan import PoolingJob
from stanchion_gateway.pipeline.generation import Run
from stanchion_gateway.pipeline.plan import Job
from stanchion_shared.errors import Problem


@dataclass(slots=True)
class Exchange:
    request_id: str = ""
    job: Job | None = None
    pooling_job: PoolingJob | None = None
    run: Run | None = None
    problem: Problem | None = None
    status: int | None = None  # None until the response begins
    is_complete: bool = False  # whether all of the response was sent


observed_exchange: ContextVar[Exchange] = ContextVar("exchange")


def current_exchange() -> Exchange:
    """For a request that is not observed, one that nobody reads."""
    return observed_exchange.get(None) or Exchange()
