"""The settings of `stanchion serve`: those of all four services."""

from stanchion_gateway.settings import GatewaySettings
from stanchion_grammar.settings import GrammarSettings
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_worker.settings import WorkerSettings


class ServeSettings(WorkerSettings, GatewaySettings, SchedulerSettings, GrammarSettings):
    pass
