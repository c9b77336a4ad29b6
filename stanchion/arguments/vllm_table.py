"""Every flag of vLLM 0.32's `serve`, and the common ones of its earlier releases, in three classes.

`make docs` writes docs/vllm-flags.md from this table. A flag is written as `Flag.parse` reads it,
and a star marks one that vLLM has since removed. Rows are applied in order.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from stanchion.arguments import vllm_translations as translations
from stanchion.arguments.flags import Flag
from stanchion.arguments.values import as_count, as_object
from stanchion.arguments.vllm_translations import Translate, to, to_key


@dataclass(frozen=True)
class Row:
    usages: str
    text: str

    @cached_property
    def flags(self) -> list[Flag]:
        return [
            replace(Flag.parse(usage.lstrip("*")), is_shared=not usage.startswith("*"))
            for usage in self.usages.split()
        ]


@dataclass(frozen=True)
class Works(Row):
    """`text` says how. Without a translation, the flag is a setting of the same name."""

    translate: Translate | None = None
    needs: str = ""  # a setting without which a command has no such flag; by default its own
    is_late: bool = False  # it depends on other flags, whether they are typed or in a file


@dataclass(frozen=True)
class Ignored(Row):
    """It only tunes vLLM's insides. `text` says why none is needed."""


@dataclass(frozen=True)
class Refused(Row):
    """It would change answers or security. `text` says what to do."""

    harmless: tuple[str, ...] = ()  # values that ask for what is done anyway, and are ignored


_to_draft = partial(to_key, "speculative_config")
_SAME = "As in vLLM."

WORKS = (
    Works(
        """--model= --revision= --served-model-name+ --trust-remote-code --download-dir=
        --tokenizer= --tokenizer-revision= --chat-template= --hf-overrides= --generation-config=
        --override-generation-config= --runner= --convert= --max-model-len=""",
        f"{_SAME} See [Models](models.md).",
    ),
    Works(
        """--max-num-seqs= --max-num-batched-tokens= --enable-prefix-caching --enforce-eager
        --gpu-memory-utilization/--device-memory-utilization= --block-size= --dtype= --numa-bind
        *--device=""",
        f"{_SAME} See [Running](running.md#memory-and-threads).",
    ),
    Works(
        "--quantization/-q= --kv-cache-dtype=",
        "For [the formats that we have](quantisation.md). Rounding to `fp8` gives 8-bit integers.",
    ),
    Works(
        "--enable-lora --lora-modules+ --max-loras= --max-lora-rank=",
        "With higher defaults. See [Adapters](lora.md).",
    ),
    Works(
        """--limit-mm-per-prompt= --mm-processor-kwargs= --language-model-only
        --allowed-media-domains+""",
        "No URL is fetched until its host is listed. See [Images](images.md).",
    ),
    Works(
        """--tensor-parallel-size/-tp= --pipeline-parallel-size/-pp=
        --nnodes/-n= --node-rank/-r= --master-addr= --master-port=""",
        f"{_SAME} See [Parallelism](parallelism.md).",
    ),
    Works(
        "--enable-expert-parallel/-ep",
        "Divides [whole experts](parallelism.md#whole-experts) among the ranks of `-tp`, and not "
        "among the workers of `-dp`.",
    ),
    Works(
        """--config= --host= --port= --uds= --root-path= --ssl-keyfile= --ssl-certfile=
        --ssl-ca-certs= --ssl-cert-reqs= --ssl-ciphers= --api-key+ --allowed-origins=
        --allowed-methods= --allowed-headers= --allow-credentials --disable-fastapi-docs
        --enable-force-include-usage --return-tokens-as-token-ids
        --default-chat-template-kwargs= --seed=""",
        _SAME,
    ),
    Works(
        "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser=",
        "[Optional](tools.md#flags), since the chat template tells.",
    ),
    Works("--max-logprobs=", "Any number, but not -1.", translations.max_logprobs),
    Works("--log-level=", _SAME, translations.log_level),
    Works("--hf-token?", "Sets `HF_TOKEN`.", translations.hub_token, "model"),
    Works(
        "--kv-cache-memory-bytes=",
        "`--kv-cache-memory`.",
        translations.cache_bytes,
        "kv_cache_memory",
    ),
    Works("--shutdown-timeout=", "`--drain-timeout`.", to("drain_timeout"), "drain_timeout"),
    Works(
        "--max-num-queued-tokens=",
        "`--max-queued-tokens`, which is for each key.",
        translations.queued_tokens,
        "max_queued_tokens",
    ),
    Works(
        "--data-parallel-size/-dp=",
        "That many workers on this host, each on accelerators of its own.",
        translations.replicas,
        "workers",
    ),
    Works(
        "--data-parallel-size-local/-dpl=",
        "Lowers that number.",
        translations.local_replicas,
        "workers",
    ),
    Works(
        "--data-parallel-rank/-dpn=",
        "One worker, for your own load balancer.",
        translations.one_replica,
        "workers",
    ),
    Works(
        "--headless",
        "With a `--node-rank` above 0.",
        translations.headless,
        "node_rank",
        is_late=True,
    ),
    Works("*--task=", "`--runner` and `--convert`.", translations.task, "runner"),
    Works(
        "*--rope-scaling=",
        "That key of `--hf-overrides`.",
        to_key("hf_overrides", "rope_scaling", partial(as_object, flag="--rope-scaling")),
        "hf_overrides",
    ),
    Works(
        "*--rope-theta=", "That key of `--hf-overrides`.", translations.rope_theta, "hf_overrides"
    ),
    *(
        Works(usages, f"`{key}` of `--speculative-config`.", _to_draft(key, read), "speculation")
        for usages, key, read in (
            ("--spec-method=", "method", str),
            ("--spec-model= *--speculative-model=", "model", str),
            (
                "--spec-tokens= *--num-speculative-tokens=",
                "num_speculative_tokens",
                partial(as_count, flag="--spec-tokens"),
            ),
        )
    ),
    Works(
        "--speculative-config/-sc=",
        "[A draft model, `mtp` or `ngram`](speculation.md#--speculative-config). Another method, "
        "such as EAGLE, is ignored, and `ngram` stays on.",
        translations.speculative_config,
    ),
    Works(
        "--structured-outputs-config=",
        "Its `reasoning_parser` works, and the backend's keys are ignored. Others are refused.",
        translations.structured_outputs_config,
        "reasoning_parser",
    ),
)

IGNORED = (
    Ignored(
        """--enable-chunked-prefill --async-scheduling --enable-prompt-tokens-details
        --enable-request-id-headers --enable-server-load-tracking --enable-offline-docs
        --enable-ssl-refresh --exclude-tools-when-tool-choice-none
        --sse-keep-alive-interval= --enable-fault-tolerance --fault-tolerance-config=
        *--enable-reasoning""",
        "Always on.",
    ),
    Ignored(
        """--tokenizer-mode= --config-format= --model-impl=
        --allow-deprecated-quantization --disable-sliding-window --safetensors-load-strategy=
        --safetensors-prefetch-num-threads= --safetensors-prefetch-block-size=
        --model-loader-extra-config= --ignore-patterns+ --use-tqdm-on-load --pt-load-map-location=
        --max-parallel-loading-workers= --renderer-num-workers= --fail-on-environ-validation
        *--tokenizer-pool-size= *--tokenizer-pool-type= *--tokenizer-pool-extra-config=""",
        "A model is read from its Hugging Face or GGUF files, and run as they say.",
    ),
    Ignored(
        """--compilation-config/-cc= --optimization-level/-O= --performance-mode= --kernel-config=
        --attention-config/-ac= --attention-backend= --moe-backend= --linear-backend=
        --sparse-indexer-topk-backend= --gdn-prefill-backend= --kda-prefill-backend=
        --kda-decode-backend= --mamba-backend= --mamba-ssu-algorithm= --ir-op-priority=
        --enable-flashinfer-autotune --cudagraph-capture-sizes+ --max-cudagraph-capture-size=
        --disable-cascade-attn --use-fp64-gumbel --enable-flash-late-interaction --engram-config=
        --additional-config= --enable-cumem-allocator *--max-seq-len-to-capture=
        *--max-context-len-to-capture= *--cuda-graph-sizes+""",
        "The backend chooses its kernels and graphs.",
    ),
    Ignored(
        """--scheduling-policy= --max-num-scheduled-tokens= --max-num-active-seqs=
        --max-num-queued-reqs= --long-prefill-token-threshold= --watermark= --stream-interval=
        --long-prefill-token-threshold-adaptive --scheduler-reserve-full-isl
        --prefill-schedule-interval= --api-server-count/-asc= *--num-scheduler-steps=
        *--multi-step-stream-outputs *--max-num-partial-prefills= *--max-long-partial-prefills=
        *--scheduler-delay-factor= *--preemption-mode= *--disable-async-output-proc
        *--disable-frontend-multiprocessing *--num-lookahead-slots= *--ngram-prompt-lookup-max=
        *--ngram-prompt-lookup-min= *--speculative-draft-tensor-parallel-size=
        *--speculative-max-model-len= *--speculative-disable-by-batch-size=""",
        "They tune vLLM's scheduler. See [Overload](reliability.md#overload) for ours.",
    ),
    Ignored(
        """--num-gpu-blocks-override= --prefix-caching-hash-algo= --prefix-match-unit=
        --prefix-cache-retention-interval= --kv-sharing-fast-prefill
        --swa-bounded-replay --disable-hybrid-kv-cache-manager --mamba-cache-dtype=
        --mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-mode= --use-replayssm
        --replayssm-buffer-len= --enable-mamba-shared-prefix-checkpoint
        --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds=
        *--use-v2-block-manager *--calculate-kv-scales""",
        "They tune vLLM's cache. [Ours](prefix-cache.md) is sized by `--kv-cache-memory`.",
    ),
    Ignored(
        """--kv-offloading-size= --kv-offloading-backend= --kv-transfer-config= --kv-events-config=
        --ec-transfer-config= --ec-manager-config= --offload-backend= --cpu-offload-gb=
        --cpu-offload-params+ --offload-group-size= --offload-num-in-group=
        --offload-prefetch-step= --offload-params+ *--swap-space=""",
        "Weights and cache stay on the device, and each worker computes its own prompts.",
    ),
    Ignored(
        """--distributed-executor-backend= --distributed-timeout-seconds= --ray-workers-use-nsight
        --cpu-distributed-timeout-seconds= --disable-custom-all-reduce --numa-bind-nodes+
        --numa-bind-cpus+ --decode-context-parallel-size/-dcp= --dcp-comm-backend= --dcp-q-replicate
        --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= --enable-hc-sp
        --prefill-context-parallel-size/-pcp= --all2all-backend=
        --enable-ep-weight-filter --enable-elastic-ep --elastic-ep-max-dp-size= --enable-eplb
        --eplb-config= --expert-placement-strategy= --enable-batch-sharded-sampling --enable-dbo
        --ubatch-size= --dbo-decode-token-threshold= --dbo-prefill-token-threshold=
        --enable-shm-tensor-arena *--worker-use-ray *--engine-use-ray""",
        "Ranks need no Ray. Every rank of a stage has all tokens, and experts stay where they are.",
    ),
    Ignored(
        """--data-parallel-start-rank/-dpr= --data-parallel-address/-dpa=
        --data-parallel-rpc-port/-dpp= --data-parallel-backend/-dpb= --data-parallel-hybrid-lb/-dph
        --data-parallel-external-lb/-dpe --data-parallel-supervisor-port= --dp-sync-interval=
        --disable-nccl-for-dp-synchronization --dp-supervisor-probe-interval-s=
        --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold=""",
        "Replicas are independent. On several hosts they are [a fleet](running.md#a-fleet).",
    ),
    Ignored(
        """--allowed-local-media-path=
        --media-io-kwargs= --mm-processor-cache-gb= --mm-hasher-algorithm=
        --mm-processor-cache-type= --mm-shm-cache-max-object-size-mb= --mm-encoder-tp-mode=
        --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin= --mm-tensor-ipc=
        --mm-processor-device= --mm-ipc-gpu-memory-gb= --mm-device-do-normalize --enable-mm-embeds
        --interleave-mm-strings --skip-mm-profiling --video-pruning-rate= --video-pruning-method=
        --disable-chunked-mm-input --trust-request-mm-kwargs *--disable-mm-preprocessor-cache""",
        "They tune how vLLM handles media. A local file, a video or embeddings get a 400.",
    ),
    Ignored(
        """--lora-dtype= --max-cpu-loras=
        --fully-sharded-loras --lora-target-modules+ --specialize-active-lora
        --enable-tower-connector-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
        --max-lora-cls-labels= *--lora-extra-vocab-size=""",
        "An adapter is computed on every layer that it names, or refused.",
    ),
    Ignored(
        """--enable-sleep-mode --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names+
        --enable-nccl-comm-suspend --weight-transfer-config= --enable-tokenizer-info-endpoint
        --enable-scale-out --enable-prompt-embeds --enable-trace-replay --profiler-config=
        --trust-request-chat-template --cohere-is-reasoning-model --cohere-format=""",
        "They open routes or fields that we lack, where a request gets a 404 or a 400.",
    ),
    Ignored(
        """--disable-log-stats --enable-log-requests --enable-log-outputs --enable-log-deltas
        --max-log-len= --log-error-stack --logging-config= --log-config-file= --uvicorn-log-level=
        --disable-uvicorn-access-log --disable-access-log-for-endpoints= --aggregate-engine-logging
        --enable-logging-iteration-details --show-hidden-metrics-for-version= --kv-cache-metrics
        --kv-cache-metrics-sample= --custom-histogram-buckets= --cudagraph-metrics
        --enable-mfu-metrics --enable-per-request-metrics --per-request-spec-decode-metrics=
        --otlp-traces-endpoint= --collect-detailed-traces+ --enable-layerwise-nvtx-tracing
        --jit-monitor-mode= --jit-monitor-verbose *--disable-log-requests""",
        "See [Observability](observability.md) for `--access-log`, and the variables of tracing.",
    ),
    Ignored(
        """--h11-max-incomplete-event-size= --h11-max-header-count= *--guided-decoding-backend=
        *--guided-decoding-disable-fallback *--guided-decoding-disable-any-whitespace""",
        "They tune libraries that we do not use in that way.",
    ),
)

REFUSED = (
    Refused(
        "--default-mm-loras= *--prompt-adapters+",
        "Name a LoRA adapter as a request's model, or merge the adapter into the weights.",
    ),
    Refused(
        "--load-format=",
        "Weights are read from safetensors or GGUF files; convert them, or leave the flag out.",
        (
            *("auto", "hf", "safetensors", "gguf", "mistral"),
            *("fastsafetensors", "instanttensor", "runai_streamer"),
        ),
    ),
    Refused("--hf-config-path=", "Give the keys that differ to `--hf-overrides`."),
    Refused("--code-revision=", "A model's code comes with its weights; use `--revision`."),
    Refused("--quantization-config=", "Use `--quantization`, or a checkpoint that is quantised."),
    Refused(
        "--pooler-config= *--override-pooler-config=",
        "How a model pools is read from its sentence-transformers files; change those in a copy.",
    ),
    Refused(
        "--kv-cache-dtype-skip-layers+",
        "All layers have one type of cache; leave this flag out, or `--kv-cache-dtype` too.",
    ),
    Refused(
        "--chat-template-content-format=",
        "A template is given a message's text as one string; leave the flag out.",
        ("auto", "string"),
    ),
    Refused("--device-ids=", "Set `CUDA_VISIBLE_DEVICES` or `ASCEND_RT_VISIBLE_DEVICES`."),
    Refused(
        "--logprobs-mode=",
        "Logprobs are always those of the model, before any sampling option; leave the flag out.",
        ("raw_logprobs",),
    ),
    Refused(
        "--logits-processors+ *--logits-processor-pattern= --watermark-config=",
        "No code of yours runs in a step. Use `logit_bias`, `bad_words` or a constraint.",
    ),
    Refused(
        "--tool-parser-plugin= --reasoning-parser-plugin= --reasoning-config=",
        "Calls and thinking are read as the chat template writes them. Leave out the flag and the "
        "parser's name, and check the result with `stanchion doctor MODEL`.",
    ),
    Refused(
        "--tool-strict-level=",
        "Calls always follow their schemas. To have one refused that cannot be enforced in full, "
        "send `strict: true`.",
        ("auto", "function"),
    ),
    Refused(
        "*--guided-decoding-disable-additional-properties",
        "Put `additionalProperties: false` into the schema.",
    ),
    Refused("--tool-server=", "The server runs no tool; have the client run it."),
    Refused("--response-role=", "Replies have the role `assistant`.", ("assistant",)),
    Refused(
        "--anthropic-disabled-thinking-effort=",
        "Send `output_config.effort` in the request.",
        ("auto",),
    ),
    Refused(
        "--fingerprint-mode= --fingerprint-value=",
        "`system_fingerprint` says which workers compute alike; leave the flag out.",
        ("full", "hash"),
    ),
    Refused(
        "--middleware=",
        "Put a proxy in front, or use `--keys-file` and `--access-log`. Leaving out a middleware "
        "that checks callers would open the server.",
    ),
    Refused(
        "--worker-cls= --worker-extension-cls= --scheduler-cls= --model-class-overrides= "
        "--io-processor-plugin=",
        "vLLM's classes cannot run here. Leave the flag out, or write a backend plug-in.",
        ("auto",),
    ),
    Refused(
        "--skip-tokenizer-init --tokens-only",
        "A tokenizer is always loaded. Leave the flag out, and send token ids with "
        "`return_token_ids`.",
    ),
    Refused(
        "--enable-return-routed-experts --return-sampling-mask --aux-output-config=",
        "Replies have no such output; leave the flag out.",
    ),
    Refused(
        "--mm-encoder-only --diffusion-config/-dc=",
        "Only models that read and write text token by token, or pool it, are served.",
    ),
    Refused("--grpc --grpc-port=", "There is no gRPC; call the HTTP API."),
    Refused(
        "--data-parallel-multi-port-external-lb/-dpm",
        "One port serves all replicas; leave the flag out.",
    ),
)
