"""The worker's settings. Where vLLM has a flag for the same thing, the name is vLLM's."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator
from pydantic_settings import NoDecode

from stanchion_shared.errors import StartupError
from stanchion_shared.home import expand_home
from stanchion_shared.process.binding import Binding, choose_binding
from stanchion_shared.process.topology import topology_at_start
from stanchion_shared.settings import ServiceSettings
from stanchion_worker import spellings
from stanchion_worker.lora_module import LoraModule, read_modules
from stanchion_worker.runner import CacheType, Device, Quantization, RunnerOptions, WeightType
from stanchion_worker.shard import WHOLE, Shard
from stanchion_worker.speculative_config import SpeculativeConfig
from stanchion_worker.torchrun import host_defaults

_JsonObject = Annotated[dict[str, Any], NoDecode, BeforeValidator(spellings.json_object)]
_Name = Annotated[str, Field(min_length=1)]

_MAX_RANKS = 256
_STEP_TOKENS = 512
_ACCELERATOR_STEP_TOKENS = 2048
_SPARE_LOGIT_ROWS = 256  # in a step, for drafts and prompts' logprobs


class TokenizerSettings(ServiceSettings):
    """Where a model's files come from, and how its input is written."""

    revision: str | None = Field(None, description="branch, tag or commit on the hub")
    tokenizer: str | None = Field(
        None, min_length=1, description="a name or folder whose tokenizer and chat template to use"
    )
    tokenizer_revision: str | None = Field(
        None, description="the tokenizer's branch, tag or commit on the hub"
    )
    download_dir: Path | None = Field(
        None, description="folder to download models to, instead of the hub's cache"
    )
    chat_template: str | None = Field(
        None, description="a Jinja file, or the template itself, to use instead of the model's"
    )

    def replaces_tokenizer(self, model: str) -> bool:
        has_own_revision = self.tokenizer_revision not in (None, self.revision)
        return self.tokenizer not in (None, model) or has_own_revision

    _read_optional = field_validator(
        "revision", "tokenizer", "tokenizer_revision", "download_dir", mode="before"
    )(spellings.optional)

    @field_validator("download_dir")
    @classmethod
    def _expand_home(cls, folder: Path | None) -> Path | None:
        return folder and expand_home(folder).absolute()


class PoolingSettings(TokenizerSettings):
    """What a checkpoint is served as."""

    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="whether the model yields text or vectors; auto asks its files"
    )
    convert: Literal["auto", "none", "embed", "classify"] = Field(
        "auto", description="serve the model as an embedder or a classifier"
    )
    hf_overrides: _JsonObject = Field({}, description="JSON with keys to change in config.json")

    @model_validator(mode="after")
    def _check_conversion(self) -> Self:
        if self.runner == "generate" and self.convert in ("embed", "classify"):
            raise StartupError(f"--convert {self.convert} needs --runner pooling, not generate")
        return self


class WorkerSettings(PoolingSettings):
    model: str = Field(
        min_length=1, description="a Hugging Face model name, a folder, a GGUF file, or REPO:Q4_K_M"
    )
    served_model_name: Annotated[list[_Name], NoDecode, BeforeValidator(spellings.names)] = Field(
        [], description="the names that clients use; by default the model as it was given"
    )
    generation_config: str = Field(
        "auto",
        min_length=1,
        description="where sampling defaults come from: auto is the model's file, vllm is none, "
        "or name a folder or file",
    )
    override_generation_config: _JsonObject = Field(
        {}, description='JSON with sampling defaults to change, such as {"temperature": 0.5}'
    )
    trust_remote_code: bool = Field(
        False, description="run the Python code that comes with a model that is not built in"
    )

    device: Device = Field("auto", description="where the model runs")
    backend: str = Field("auto", description="auto, cpu, portable, or the name of a plug-in")
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads; by default this worker's share of the cores"
    )
    workers: int = Field(1, ge=1, le=256, description="workers that share this machine")
    spread_workers: bool = Field(
        False, description="give each of them accelerators of its own, instead of the first ones"
    )
    worker_index: int | None = Field(
        None, ge=0, description="which of them this is, from 0; by default they agree on that"
    )
    numa_bind: bool = Field(
        True, description="keep a CPU worker's or rank's threads and memory on its NUMA nodes"
    )
    dtype: WeightType = Field("auto", description="type of the weights; auto is the checkpoint's")
    quantization: Quantization | None = Field(
        None,
        description="int4, int8, fp8 and int16 (x86's default) round 16-bit weights at load; "
        "any other name must agree with the checkpoint",
    )
    enforce_eager: bool = Field(False, description="never capture device graphs")

    tensor_parallel_size: int = Field(
        1, ge=1, le=_MAX_RANKS, description="ranks that split each layer"
    )
    pipeline_parallel_size: int = Field(
        1,
        ge=1,
        le=_MAX_RANKS,
        description="stages of consecutive layers, each with that many ranks",
    )
    enable_expert_parallel: bool = Field(
        False, description="give each rank some whole experts, instead of a part of every one"
    )
    nnodes: int = Field(1, ge=1, description="hosts that all those ranks are spread over")
    node_rank: int = Field(0, ge=0, description="which of those hosts this is, from 0")
    master_addr: str = Field("", description="an address of host 0 that the other hosts can reach")
    master_port: int = Field(29500, ge=1, le=65535, description="the port there at which they meet")

    max_model_len: int | None = Field(
        None,
        ge=2,
        description="most tokens of prompt and output, such as 32K; by default the model's limit",
    )
    max_num_seqs: int = Field(256, ge=1, description="most sequences that one worker holds")
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        description=f"most tokens in one step; by default {_STEP_TOKENS}, and "
        f"{_ACCELERATOR_STEP_TOKENS} on CUDA and Ascend",
    )
    block_size: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="tokens in a block of the KV cache, rounded up to a multiple of 16",
    )
    kv_cache_memory: ByteSize | None = Field(
        None, description="size of each worker's KV cache, such as 4GiB"
    )
    kv_cache_dtype: CacheType = Field(
        "auto", description="type of the KV cache; fp8 is 8-bit integers with scales"
    )
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="share of an accelerator's memory to use"
    )
    enable_prefix_caching: bool = Field(True, description="reuse computed prefixes")
    speculation: bool = Field(True, description="verify guessed tokens; never changes an answer")
    speculative_config: Annotated[SpeculativeConfig | None, NoDecode] = Field(
        None,
        description='JSON that says who guesses, such as {"model": "A/SMALL-MODEL"} or '
        '{"method": "mtp"}',
    )
    step_timeout: float = Field(
        300, gt=0, description="seconds after which a step is stuck and the engine is replaced"
    )

    enable_lora: bool = Field(False, description="serve LoRA adapters beside the model")
    lora_modules: Annotated[list[LoraModule], NoDecode, BeforeValidator(read_modules)] = Field(
        [], description="adapters to serve from the start, each as NAME=FOLDER or NAME=REPOSITORY"
    )
    max_loras: int = Field(8, ge=1, le=256, description="most adapters in one step; others wait")
    max_lora_rank: int | None = Field(
        None, ge=1, le=1024, description="highest rank of an adapter; by default the backend's"
    )

    language_model_only: bool = Field(False, description="leave the vision tower out")
    limit_mm_per_prompt: _JsonObject = Field(
        {}, description='JSON with the most images in a prompt, such as {"image": 4}'
    )
    mm_processor_kwargs: _JsonObject = Field(
        {}, description='JSON with settings of the image processor, such as {"max_pixels": 1000000}'
    )
    max_image_pixels: int = Field(2**26, ge=1, description="largest image, before it is resized")

    @property
    def served_name(self) -> str:
        return self.served_model_name[0] if self.served_model_name else self.model

    @property
    def aliases(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name))[1:]

    @property
    def drafting(self) -> SpeculativeConfig | None:
        """`--no-speculation` wins, so that it can be added to any command for comparison."""
        return self.speculative_config if self.speculation else None

    @property
    def loads_mtp(self) -> bool:
        return self.drafting is not None and self.drafting.method == "mtp"

    @property
    def max_step_tokens(self) -> int:
        """Ask once `--device auto` is resolved, which takes torch."""
        has_kernels = self.backend == "auto" and self.device in ("cuda", "npu")
        default = _ACCELERATOR_STEP_TOKENS if has_kernels else _STEP_TOKENS
        return self.max_num_batched_tokens or default

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def group_flags(self) -> str:
        """Those that ask for several ranks, for an error to name."""
        flags = ["--tensor-parallel-size", "--pipeline-parallel-size"]
        if self.pipeline_parallel_size == 1:
            return flags[0]
        return flags[1] if self.tensor_parallel_size == 1 else " or ".join(flags)

    @property
    def local_ranks(self) -> range:
        per_host = self.num_ranks // self.nnodes
        return range(self.node_rank * per_host, (self.node_rank + 1) * per_host)

    @property
    def first_accelerator(self) -> int:
        """Among this host's. Its other ranks take the next ones."""
        return (self.worker_index or 0) * len(self.local_ranks) if self.spread_workers else 0

    def for_child(self) -> str:
        """As JSON, without the credentials, which only the service needs."""
        needed = set(WorkerSettings.model_fields) - {"nats_url", "redis_url"}
        return self.model_dump_json(include=needed)

    def binding(self, rank: int) -> Binding:
        """That of one of this host's ranks. A worker's ranks are neighbours."""
        num_ranks = len(self.local_ranks)
        worker = 0 if self.workers == 1 else self.worker_index
        index = None if worker is None else worker * num_ranks + rank % num_ranks
        choose = partial(choose_binding, topology_at_start(), self.workers * num_ranks)
        if self.numa_bind:
            return choose(index, self.threads)
        return Binding(choose(None, self.threads).num_threads)

    def runner_options(self, folder: Path, shard: Shard = WHOLE) -> RunnerOptions:
        return RunnerOptions(
            folder=folder,
            device=self.device,
            dtype=self.dtype,
            quantization=self.quantization,
            kv_cache_dtype=self.kv_cache_dtype,
            kv_cache_bytes=self.kv_cache_memory,
            num_local_workers=self.workers,
            shares_accelerators=not self.spread_workers,
            num_local_ranks=len(self.local_ranks),
            gpu_memory_utilization=self.gpu_memory_utilization,
            block_size=self.block_size,
            max_model_len=self.max_model_len,
            max_step_tokens=self.max_step_tokens,
            max_logit_rows=self.max_num_seqs + _SPARE_LOGIT_ROWS,
            num_threads=self.binding(shard.group_rank).num_threads,
            enforce_eager=self.enforce_eager,
            trust_remote_code=self.trust_remote_code,
            loads_mtp=self.loads_mtp,
            max_loras=self.max_loras if self.enable_lora or self.lora_modules else 0,
            max_lora_rank=self.max_lora_rank,
            shard=replace(shard, has_whole_experts=self.enable_expert_parallel),
        )

    _read_memory = field_validator("kv_cache_memory", mode="before")(spellings.optional)
    _read_dtype = field_validator("dtype", mode="before")(spellings.weight_type)
    _read_quantization = field_validator("quantization", mode="before")(spellings.quantization)
    _read_length = field_validator("max_model_len", mode="before")(spellings.context_length)
    _read_step = field_validator("max_num_batched_tokens", mode="before")(spellings.count)
    _read_cache_type = field_validator("kv_cache_dtype", mode="before")(spellings.cache_type)
    _read_limits = field_validator("limit_mm_per_prompt", mode="before")(spellings.media_limits)
    _round_block_size = field_validator("block_size")(spellings.whole_blocks)

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _read_speculative_config(cls, given: object) -> SpeculativeConfig | None:
        if given is None or isinstance(given, SpeculativeConfig):
            return given
        return SpeculativeConfig.read(given)

    @model_validator(mode="before")
    @classmethod
    def _follow_torchrun(cls, given: dict[str, Any]) -> dict[str, Any]:
        return host_defaults(given, os.environ) | given

    @model_validator(mode="after")
    def _check_adapter_names(self) -> Self:
        for module in self.lora_modules:
            if module.name in (self.served_name, *self.aliases):
                raise StartupError(
                    f"--lora-modules names an adapter {module.name!r}, as the model is called; "
                    "choose another name"
                )
        return self

    @model_validator(mode="after")
    def _check_hosts(self) -> Self:
        if self.num_ranks > _MAX_RANKS:
            raise StartupError(
                f"A group has at most {_MAX_RANKS} ranks, got {self.num_ranks}; "
                f"lower {self.group_flags}"
            )
        if self.num_ranks % self.nnodes:
            raise StartupError(
                "--tensor-parallel-size times --pipeline-parallel-size counts the ranks of all "
                f"hosts, so it must be a multiple of --nnodes ({self.nnodes}), got {self.num_ranks}"
            )
        if self.node_rank >= self.nnodes:
            raise StartupError(
                f"--node-rank must be less than --nnodes ({self.nnodes}), got {self.node_rank}"
            )
        if self.worker_index is not None and self.worker_index >= self.workers:
            raise StartupError(
                f"--worker-index must be less than --workers ({self.workers}), "
                f"got {self.worker_index}"
            )
        if self.nnodes > 1 and not self.master_addr:
            raise StartupError("--nnodes needs --master-addr, an address of the first host")
        if self.nnodes > 1 and self.workers > 1:
            raise StartupError(
                "--workers cannot be combined with --nnodes; start each group with a command and "
                "a --master-port of its own"
            )
        return self
