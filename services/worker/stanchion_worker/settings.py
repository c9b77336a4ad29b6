"""The worker's settings. Where vLLM has a flag for the same thing, the name is vLLM's."""

from pydantic import ByteSize, Field

from stanchion_shared.settings import ServiceSettings
from stanchion_worker.runner import CacheType, Device, Quantization, WeightType


class WorkerSettings(ServiceSettings):
    model: str = Field(min_length=1, description="a Hugging Face model name, or a folder")
    served_model_name: str | None = Field(None, description="the name that clients use")
    revision: str | None = Field(None, description="branch, tag or commit on the hub")
    chat_template: str | None = Field(
        None, description="a Jinja file, or the template itself, to use instead of the model's"
    )
    trust_remote_code: bool = Field(False, description="accepted; no model's own code is run")

    device: Device = Field("auto", description="where the model runs")
    backend: str = Field("auto", description="auto, cpu, portable, or the name of a plug-in")
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads; by default this worker's share of the cores"
    )
    workers: int = Field(1, ge=1, le=256, description="workers that share this machine")
    dtype: WeightType = Field("auto", description="type of the weights; auto is the checkpoint's")
    quantization: Quantization | None = Field(None, description="quantise the weights at load")
    enforce_eager: bool = Field(False, description="never capture device graphs")
    tensor_parallel_size: int = Field(1, ge=1, le=1, description="devices that one model spans")

    max_model_len: int | None = Field(
        None, ge=2, description="most tokens of prompt and output; by default the model's limit"
    )
    max_num_seqs: int = Field(256, ge=1, description="most sequences that one worker holds")
    max_num_batched_tokens: int = Field(512, ge=1, description="most tokens in one step")
    block_size: int | None = Field(
        None, ge=16, le=1024, multiple_of=16, description="tokens in a block of the KV cache"
    )
    kv_cache_memory: ByteSize | None = Field(
        None, description="size of each worker's KV cache, such as 4GiB"
    )
    kv_cache_dtype: CacheType = Field("auto", description="type of the KV cache")
    gpu_memory_utilization: float = Field(
        0.9, gt=0, le=1, description="share of an accelerator's memory to use"
    )
    enable_prefix_caching: bool = Field(True, description="reuse computed prefixes")
    speculation: bool = Field(True, description="verify guessed tokens; never changes an answer")
    step_timeout: float = Field(
        300, gt=0, description="seconds after which a step is stuck and the engine is replaced"
    )

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model
