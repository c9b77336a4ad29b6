"""Finds a PEFT adapter's folder, on this machine or on the hub."""

from collections.abc import Callable
from pathlib import Path

from stanchion_shared.errors import StartupError, bad_request
from stanchion_worker.checkpoint import hub

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # the first that exists is read
NEW_EMBEDDINGS = "new_embeddings.safetensors"  # where vLLM's adapters kept added tokens


def locate_adapter(
    source: str, revision: str | None, download_dir: Path | None
) -> tuple[Path, str, str | None]:
    """Its folder, its source as any worker should name it, and the hub's commit if it is there."""
    if not source or "\0" in source:
        raise bad_request("an adapter's source must be a folder or a repository on the hub")
    try:
        # Links stay as they are, since on another host they may lead elsewhere.
        path = Path(source).expanduser().absolute()
        if revision is None and path.is_dir():
            return path, str(path), None
        if revision is None and path.exists():
            raise bad_request(f"{source} is a file; give the adapter's folder, which has {CONFIG}")
    except (OSError, RuntimeError) as error:  # the latter for an unknown user's home
        raise bad_request(f"cannot look for the adapter {source}: {error}") from None
    if source.startswith(("/", ".", "~")):
        raise bad_request(f"the worker has no folder {source}; give one that every worker can read")
    folder = _from_hub(source, revision, download_dir)
    return folder, source, folder.name


def files_to_read(exists: Callable[[str], bool], source: object) -> tuple[str, str]:
    """The names of the configuration and of the weights."""
    weights = next(filter(exists, WEIGHTS), None)
    if not (weights and exists(CONFIG)):
        raise bad_request(
            f"{source} has no {CONFIG if weights or not exists(CONFIG) else WEIGHTS[0]}; give an "
            "adapter as PEFT's save_pretrained writes it"
        )
    if exists(NEW_EMBEDDINGS):
        raise bad_request(
            f"{source} adds tokens ({NEW_EMBEDDINGS}), which is not supported; merge it into its "
            "model and serve that"
        )
    return CONFIG, weights


def _from_hub(repository: str, revision: str | None, cache: hub.Cache) -> Path:
    """Without a commit it is the newest, or the cached one if the hub cannot be asked."""
    cached = hub.cached_folder(repository, revision, cache)
    if cached and not ((cached / CONFIG).exists() and any((cached / x).exists() for x in WEIGHTS)):
        cached = None
    if cached and cached.name == revision:
        return cached
    try:
        listing = hub.list_files(repository, revision)
        names = files_to_read(listing.names.__contains__, repository)
        folder = hub.download_files(repository, revision, list(names), cache)
    except StartupError as error:
        if cached:
            return cached
        reason = str(error).removeprefix(f"Cannot get the model {repository}: ")
        raise bad_request(f"cannot get the adapter {repository}: {reason}") from None
    return folder
