"""The settings of `stanchion serve`: those of all four services, and each model's share of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from pydantic import field_validator

from stanchion.arguments.flags import flag_of
from stanchion.arguments.validation import read_settings
from stanchion_gateway.settings import ChatFlags, GatewaySettings
from stanchion_grammar.settings import GrammarSettings
from stanchion_scheduler.settings import SchedulerSettings
from stanchion_shared.errors import StartupError
from stanchion_shared.settings import ServiceSettings
from stanchion_worker.settings import WorkerSettings


class ModelSettings(WorkerSettings, ChatFlags):
    @property
    def chat_flags(self) -> ChatFlags:
        return ChatFlags(**{name: getattr(self, name) for name in ChatFlags.model_fields})


# What a model may have of its own.
_MODEL_FIELDS = ModelSettings.model_fields.keys() - {*ServiceSettings.model_fields, "worker_index"}
# Those of them that describe the machine, and so are every model's unless it has its own.
_MACHINE_FIELDS = {
    *("device", "backend", "threads", "workers", "spread_workers", "numa_bind", "dtype"),
    *("enforce_eager", "max_num_seqs", "max_num_batched_tokens", "block_size", "kv_cache_memory"),
    *("gpu_memory_utilization", "enable_prefix_caching", "speculation", "step_timeout"),
    *("download_dir", "trust_remote_code", "max_image_pixels"),
}


class ServeSettings(ModelSettings, GatewaySettings, SchedulerSettings, GrammarSettings):
    @field_validator("worker_index")
    @classmethod
    def _refuse_index(cls, index: int | None) -> None:
        if index is not None:
            raise StartupError("--worker-index is for `stanchion worker`; serve numbers its own")

    def for_model(self, own: Mapping[str, Any], *, is_first: bool) -> ModelSettings:
        """The command's flags that describe a model, such as its length, are the first one's."""
        if foreign := sorted(own.keys() - _MODEL_FIELDS):
            raise StartupError(f"{flag_of(foreign[0])} is the whole server's, and not one model's")
        fields = ModelSettings.model_fields
        values = {name: getattr(self, name) for name in fields}
        if not is_first:
            values |= {name: fields[name].default for name in _MODEL_FIELDS - _MACHINE_FIELDS}
        return read_settings(ModelSettings, values | dict(own))

    def for_models(
        self, entries: Sequence[Mapping[str, Any]], typed: Collection[str] = ()
    ) -> list[ModelSettings]:
        """What was `typed` on the command line for the machine wins over every entry."""
        models: list[ModelSettings] = []
        for entry in entries or [{}]:
            own = {name: entry[name] for name in entry.keys() - _MACHINE_FIELDS.intersection(typed)}
            model = self.for_model(own, is_first=not models)
            check_names(model, models)
            models.append(model)
        if len(models) > 1 and any(model.nnodes > 1 for model in models):
            raise StartupError("--nnodes takes one model; serve the others by another command")
        if len(models) > 1 and self.nats_url and any(model.spread_workers for model in models):
            raise StartupError("With --nats-url, --data-parallel-size takes one model")
        return models

    def in_front_of(self, models: Sequence[ModelSettings]) -> Self:
        """With what the gateway must know of the command's own models."""
        chat_flags = {model.served_name: model.chat_flags for model in models}
        known = {
            "await_models": [*chat_flags, *self.await_models],
            "chat_flags_by_model": chat_flags | self.chat_flags_by_model,
        }
        return self.model_copy(update=known)


def check_names(model: WorkerSettings, others: Sequence[WorkerSettings]) -> None:
    taken = {name for other in others for name in (other.served_name, *other.aliases)}
    if clash := taken.intersection((model.served_name, *model.aliases)):
        raise StartupError(
            f"Two models are called {min(clash)}; give one a served-model-name, or for more "
            "workers of one model use --workers"
        )
