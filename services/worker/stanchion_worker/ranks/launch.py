"""How a rank's process is started, by the engine on the first host and by `Node` on the others."""

import os

from stanchion_worker.settings import WorkerSettings

RANK_MODULE = "stanchion_worker.boot.rank_process"


_SETTINGS_VARIABLE = "STANCHION_RANK_SETTINGS"
_UNNEEDED_SETTINGS = {"nats_url", "redis_url", "chat_template"}


def rank_variables(settings: WorkerSettings) -> dict[str, str]:
    needed = set(WorkerSettings.model_fields) - _UNNEEDED_SETTINGS
    return {_SETTINGS_VARIABLE: settings.model_dump_json(include=needed)}


def inherited_settings() -> WorkerSettings:
    return WorkerSettings.model_validate_json(os.environ.pop(_SETTINGS_VARIABLE))
