"""The variables in which torchrun, and the schedulers that feed it, describe a job's hosts."""

from collections.abc import Mapping
from typing import Any

from stanchion_shared.errors import StartupError

# First what torchrun sets, then what it reads, then what launch scripts pass to it.
_VARIABLES = {
    "nnodes": ("GROUP_WORLD_SIZE", "PET_NNODES", "NNODES"),
    "node_rank": ("GROUP_RANK", "PET_NODE_RANK", "NODE_RANK"),
    "master_addr": ("MASTER_ADDR", "PET_MASTER_ADDR"),
    "master_port": ("MASTER_PORT", "PET_MASTER_PORT"),
}


def host_defaults(given: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, str]:
    """Values for the settings that `given` lacks. None unless a group spans hosts."""
    if all(str(given.get(f"{kind}_parallel_size", 1)) == "1" for kind in ("tensor", "pipeline")):
        return {}
    if (num_copies := variables.get("LOCAL_WORLD_SIZE", "1")) != "1" and _is_torchrun(variables):
        raise StartupError(
            f"torchrun started {num_copies} processes on this host, and Stanchion starts a host's "
            "ranks itself; give torchrun --nproc-per-node 1"
        )
    defaults = {}
    for field, names in _VARIABLES.items():
        if field not in given and (name := next(filter(variables.get, names), None)):
            defaults[field] = variables[name]
            if field != "master_addr" and not defaults[field].isdecimal():
                raise StartupError(
                    f"{name} must be a whole number, got {defaults[field]!r}; "
                    f"correct it, or give --{field.replace('_', '-')}"
                )
        if str((defaults | dict(given)).get("nnodes", 1)) == "1":
            return {}
    if "master_port" in defaults and _is_torchrun(variables):
        defaults["master_port"] = str(int(defaults["master_port"]) + 1)  # its store holds the port
    return defaults


def _is_torchrun(variables: Mapping[str, str]) -> bool:
    return "TORCHELASTIC_RUN_ID" in variables
