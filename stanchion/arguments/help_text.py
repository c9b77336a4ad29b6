"""A command's help, by subject."""

import argparse
import typing
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import ByteSize
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from stanchion.arguments.flags import Arity, Flag, Flags, without_none

# What is in none comes first, under argparse's own heading: a tool's own flags.
SUBJECTS = {
    "model": """model served_model_name revision download_dir trust_remote_code tokenizer
        tokenizer_revision chat_template hf_overrides runner convert max_model_len""",
    "answers": """generation_config override_generation_config seed default_chat_template_kwargs
        tool_call_parser reasoning_parser enable_auto_tool_choice enable_force_include_usage
        return_tokens_as_token_ids chat_flags_by_model""",
    "device and memory": """device backend threads numa_bind dtype quantization kv_cache_memory
        kv_cache_dtype gpu_memory_utilization block_size""",
    "speed": """max_num_seqs max_num_batched_tokens enable_prefix_caching speculation
        speculative_config enforce_eager""",
    "parallelism": """workers spread_workers worker_index tensor_parallel_size
        pipeline_parallel_size enable_expert_parallel nnodes node_rank master_addr master_port""",
    "adapters": "enable_lora lora_modules max_loras max_lora_rank",
    "images and audio": """language_model_only limit_mm_per_prompt mm_processor_kwargs
        max_image_pixels max_image_bytes allowed_media_domains media_fetch_timeout max_audio_bytes
        max_audio_seconds""",
    "listening": """host port uds root_path probe_port ssl_certfile ssl_keyfile ssl_ca_certs
        ssl_cert_reqs ssl_ciphers disable_fastapi_docs""",
    "access": """api_key keys_file admin_key share_prefix_cache allowed_hosts allowed_origins
        allowed_methods allowed_headers allow_credentials""",
    "limits": """queue_timeout step_timeout drain_timeout max_queued_tokens max_body_bytes
        max_json_depth max_json_values max_n max_prompts max_stop_strings max_stop_length
        max_logprobs max_tools""",
    "grammars": """grammar_timeout grammar_memory grammar_compilers grammar_cache_memory
        grammar_check_timeout""",
    "files, batches and responses": """data_dir max_file_bytes max_stored_bytes file_ttl
        max_batch_lines batch_window max_recent_response_bytes recent_response_ttl""",
    "fleet": """nats_url redis_url tls_ca_file tls_cert_file tls_key_file expected_models
        await_models gather_metrics""",
    "logs": "log_level log_format access_log",
}
_VARIABLES = "Every flag is also a variable: --nats-url is STANCHION_NATS_URL."
_VLLM = " vLLM's other flags are accepted, or refused with what to do; see docs/vllm-flags.md."


def help_text(flags: Flags, summary: str, usage: str, settings_class: type[BaseSettings]) -> str:
    fields = settings_class.model_fields
    parser = argparse.ArgumentParser(
        f"stanchion {flags.command}",
        " ".join(filter(None, ["%(prog)s", usage, "[FLAG ...]"])),
        f"{summary[0].upper()}{summary[1:]}.",
        _VARIABLES + _VLLM * ("max_model_len" in fields),
    )
    parser.add_argument("--config", metavar="FILE", help="YAML file of flags; those given here win")
    add_flags(parser, [flags.by_name[name] for name in fields], settings_class)
    return parser.format_help()


def add_flags(
    parser: argparse.ArgumentParser, flags: Sequence[Flag], settings_class: type[BaseSettings]
) -> None:
    """Those that are no setting are taken, but not shown."""
    fields, ungrouped = settings_class.model_fields, {flag.name: flag for flag in flags}
    groups = []
    if "log_level" in fields:  # in a command that runs no service, the names mean other things
        for title, names in SUBJECTS.items():
            members = [ungrouped.pop(name) for name in names.split() if name in ungrouped]
            groups.append((parser.add_argument_group(title).add_argument, members))
    for add, members in [(parser.add_argument, list(ungrouped.values())), *groups]:
        for flag in members:
            add(str(flag), *flag.aliases, **_options(flag, fields.get(flag.name)))


def _options(flag: Flag, field: FieldInfo | None) -> dict[str, Any]:
    text = _description(field) if field else argparse.SUPPRESS
    options: dict[str, Any] = {"help": text, "default": argparse.SUPPRESS}
    match flag.arity:
        case Arity.SWITCH:
            return options | {"action": argparse.BooleanOptionalAction}
        case Arity.SEVERAL:
            return options | {"nargs": "+", "metavar": "VALUE"}
        case Arity.OPTIONAL:
            return options | {"nargs": "?"}
    if field and typing.get_origin(kind := without_none(field.annotation)) is Literal:
        return options | {"metavar": f"{{{','.join(map(str, typing.get_args(kind)))}}}"}
    return options | {"metavar": flag.name.rpartition("_")[2].upper()}


def _description(field: FieldInfo) -> str:
    text, default = field.description or "", field.default
    if isinstance(default, bool):
        text += f" (default: {'on' if default else 'off'})"
    elif isinstance(default, int) and field.annotation is ByteSize:
        text += f" (default: {ByteSize(default).human_readable()})"
    elif isinstance(default, int | float | str) and default != "":
        text += f" (default: {default})"
    return text.replace("%", "%%")
