"""The gateway's flags for files and batches."""

from pathlib import Path

from pydantic import Field

from stanchion_shared.settings import ServiceSettings

MAX_STORED_BYTES = 4 * 2**30


class ArchiveSettings(ServiceSettings):
    data_dir: Path | None = Field(
        None,
        description="where files and batches are kept without NATS "
        "(default: ~/.local/share/stanchion/port-PORT)",
    )
    max_file_bytes: int = Field(200 * 2**20, ge=1, description="largest uploaded file")
    max_stored_bytes: int = Field(
        MAX_STORED_BYTES, ge=1, description="most that one key may keep in files and results"
    )
    file_ttl: int = Field(30 * 86400, ge=1, description="seconds that files and results are kept")
    max_batch_lines: int = Field(50_000, ge=1, description="most requests in an uploaded batch")
    batch_window: int = Field(256, ge=1, description="requests of one batch in progress at a time")
