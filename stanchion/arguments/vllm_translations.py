"""What those of vLLM's flags mean here that are no setting under the same name."""

import re
from collections.abc import Callable
from typing import Any

from stanchion.arguments.given import Given
from stanchion.arguments.values import as_count, as_object
from stanchion_shared.errors import StartupError

Translate = Callable[[Given, Any], None]

_FLEET = "For replicas on several hosts, run `stanchion worker` on each with --nats-url"
_TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
}
_OTHER_PROPOSERS = """
    eagle eagle3 medusa mlp_speculator suffix dflash dspark custom_class extract_hidden_states
"""
_SPECULATIVE_TUNING = """
    enforce_eager draft_tensor_parallel_size moe_backend attention_backend kv_cache_dtype
    code_revision index_share_for_mtp_iteration disable_padded_drafter_batch
    disable_eagle_block_drop use_local_argmax_reduction parallel_drafting draft_load_config
    num_speculative_tokens_per_batch_size enable_adaptive_verification draft_sample_method
    disable_by_batch_size disable_logprobs disable_mqa_scorer
"""
_GRAMMAR_TUNING = "backend", "disable_fallback", "disable_any_whitespace"


def to(setting: str) -> Translate:
    def translate(given: Given, value: Any) -> None:
        given.settings[setting] = value

    return translate


def to_key(setting: str, key: str, read: Callable[[Any], Any] = str) -> Translate:
    return lambda given, value: given.add_keys(setting, {key: read(value)})


def cache_bytes(given: Given, size: Any) -> None:
    """There a capital is a power of 1024. In our own flag it has always been one of 1000."""
    given.settings["kv_cache_memory"] = re.sub(r"(?<=\d[KMGT])$", "iB", str(size))


def hub_token(given: Given, token: Any) -> None:
    if isinstance(token, str):  # without one it means the stored token, which is used anyway
        given.variables["HF_TOKEN"] = token


def log_level(given: Given, level: Any) -> None:
    level = str(level).lower()
    given.settings["log_level"] = "error" if level == "critical" else level


def task(given: Given, name: Any) -> None:
    if str(name) not in _TASKS:
        raise StartupError(f"--task must be one of {', '.join(_TASKS)}, got {name!r}")
    given.settings |= _TASKS[name]


def rope_theta(given: Given, theta: Any) -> None:
    try:
        given.add_keys("hf_overrides", {"rope_theta": float(theta)})
    except (TypeError, ValueError):
        raise StartupError(f"--rope-theta must be a number, got {theta!r}") from None


def replicas(given: Given, count: Any) -> None:
    if (count := as_count(count, "--data-parallel-size")) == 1:
        return
    if str(given.settings.get("nnodes", 1)) != "1":
        raise StartupError(f"--data-parallel-size cannot be combined with --nnodes. {_FLEET}")
    given.settings |= {"workers": count, "spread_workers": True}


def local_replicas(given: Given, count: Any) -> None:
    if str(count) == "0":
        raise StartupError(f"--data-parallel-size-local 0 is `stanchion gateway`. {_FLEET}")
    given.settings["workers"] = as_count(count, "--data-parallel-size-local")


def queued_tokens(given: Given, count: Any) -> None:
    from stanchion_worker import spellings  # which the gateway's image lacks

    try:
        given.settings["max_queued_tokens"] = spellings.count(count)
    except ValueError as error:
        raise StartupError(f"--max-num-queued-tokens {error}, got {count!r}") from None


def max_logprobs(_: Given, count: Any) -> None:
    if str(count) == "-1":
        raise StartupError(
            "--max-logprobs -1 would let one reply fill the memory; give the most that you need"
        )


def one_replica(given: Given, _: Any) -> None:
    given.settings["workers"] = 1


def headless(given: Given, is_on: Any) -> None:
    if is_on and str(given.settings.get("node_rank", 0)) == "0":
        raise StartupError(f"--headless needs a --node-rank above 0. {_FLEET}")


def speculative_config(given: Given, value: Any) -> None:
    """No proposer changes an answer, so one that we lack gives way to the default."""
    if not isinstance(value, str | dict):
        return
    config = as_object(value, "--speculative-config")
    method = str(config.get("method") or "")
    # Without a method, vLLM too goes by the draft's name.
    if method in _OTHER_PROPOSERS.split() or (
        not method and "eagle" in str(config.get("model")).lower()
    ):
        given.ignored.append(f"--speculative-config ({method or 'eagle'})")
        del given.settings["speculative_config"]
        return
    tuning = [key for key in _SPECULATIVE_TUNING.split() if key in config]
    given.ignored += [f"--speculative-config.{key}" for key in tuning]
    given.settings["speculative_config"] = {k: v for k, v in config.items() if k not in tuning}


def structured_outputs_config(given: Given, value: Any) -> None:
    flag = "--structured-outputs-config"
    for key, option in as_object(value, flag).items():
        if key == "reasoning_parser" and option:
            given.settings[key] = option
        elif key in _GRAMMAR_TUNING or not option:
            given.ignored.append(f"{flag}.{key}")
        else:
            raise StartupError(
                f"{flag}.{key} is not supported: a schema is enforced as it is written, from where "
                "the model's thinking ends. Leave the key out"
            )
