"""The settings of `stanchion serve`: those of all four services."""

from pydantic import field_validator

from stanchion_gateway.settings import GatewaySettings
from stanchion_grammar.settings import GrammarSettings
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.errors import StartupError
from stanchion_worker.settings import WorkerSettings


class ServeSettings(WorkerSettings, GatewaySettings, SchedulerSettings, GrammarSettings):
    @field_validator("worker_index")
    @classmethod
    def _refuse_index(cls, index: int | None) -> None:
        if index is not None:
            raise StartupError("--worker-index is for `stanchion worker`; serve numbers its own")
