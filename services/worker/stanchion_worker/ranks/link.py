"""What the first rank and each other one say to each other, beside the collectives.

A collective has a deadline, and NCCL waits in one by spinning. So ranks wait for their next step
here, on a plain socket, whose closing also tells each side that the other has gone.
"""

import socket
from pathlib import Path

import msgspec

from stanchion_shared import __version__
from stanchion_shared.process.framing import frame, read_frame
from stanchion_worker.checkpoint import model_files
from stanchion_worker.plan import StepPlan
from stanchion_worker.settings import WorkerSettings

RANK_MODULE = "stanchion_worker.boot.rank_process"
LOOPBACK = "127.0.0.1"

_MAX_MESSAGE_BYTES = 2**28
_SILENT_HOST_S = 10
_AGREED_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "enable_expert_parallel",
    "nnodes",
    "runner",
    "convert",
    "hf_overrides",
    "backend",
    "device",
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "block_size",
    "max_model_len",
    "max_num_seqs",
    "language_model_only",
    "limit_mm_per_prompt",
    "max_lora_rank",
)


class _Message(msgspec.Struct, tag=True):
    pass


class Configure(_Message):
    """From a rank's parent, before all else."""

    settings_json: str
    folder: str | None = None  # the one that is served, if the parent has found it


class Hello(_Message):
    """From a rank on another host."""

    rank: int
    terms: dict[str, str]


class Start(_Message):
    """Every rank is present, and they meet at this store of torch's."""

    store_host: str
    store_port: int


class Loaded(_Message):
    arithmetic: str
    adapted_modules: list[str] = []


class Failed(_Message):
    reason: str


class Step(_Message):
    plan: StepPlan


class AdapterPiece(_Message):
    """Of its encoded files. Each rank answers the last."""

    number: int
    content: bytes
    is_last: bool


class AdapterRead(_Message):
    refusal: str | None


class PlaceAdapter(_Message):
    slot: int
    number: int


class ForgetAdapter(_Message):
    number: int


Order = Step | AdapterPiece | PlaceAdapter | ForgetAdapter  # to a rank that has started
Message = Configure | Hello | Start | Loaded | Failed | AdapterRead | Order

_decode = msgspec.msgpack.Decoder(Message).decode


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._incoming = connection.makefile("rb")
        if connection.family != socket.AF_UNIX:
            _watch_host(connection)

    def receive(self) -> Message | None:
        """None once the other side has gone, or if it does not speak this protocol."""
        try:
            return _decode(read_frame(self._incoming, _MAX_MESSAGE_BYTES) or b"")
        except msgspec.DecodeError:
            return None

    def close(self) -> None:
        self._incoming.close()
        self.connection.close()


def send(message: Message, *links: Link) -> None:
    data = frame(message)
    for link in links:
        link.connection.sendall(data)


def terms_of(settings: WorkerSettings, folder: Path) -> dict[str, str]:
    """What must be the same on every host, under the names that an operator knows."""
    flags = {
        f"--{name.replace('_', '-')}": str(getattr(settings, name)) for name in _AGREED_SETTINGS
    }
    flags["--max-num-batched-tokens"] = str(settings.max_step_tokens)
    # The other methods guess on the first rank alone.
    flags["--speculative-config's mtp"] = "on" if settings.loads_mtp else "off"
    flags["--max-loras, with --enable-lora"] = str(settings.runner_options(folder).max_loras)
    return {"version": __version__, **flags, "weights": model_files.identify_weights(folder)}


def _watch_host(connection: socket.socket) -> None:
    """A host that loses power closes nothing. The kernel's probes notice, and wake nobody."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (
        ("TCP_NODELAY", 1),
        ("TCP_KEEPIDLE", 2),
        ("TCP_KEEPINTVL", 1),
        ("TCP_USER_TIMEOUT", _SILENT_HOST_S * 1000),
    ):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
