"""OpenTelemetry's GenAI attributes, as of semantic conventions 1.41. They are not yet stable.

No text of a request or an answer goes into a span, so stop sequences are left out.
"""

from opentelemetry.util.types import AttributeValue

from stanchion_gateway.pipeline.encoder_plan import PoolingJob
from stanchion_gateway.pipeline.generation import Run
from stanchion_gateway.pipeline.plan import Job
from stanchion_gateway.protocols.openai.options import ChatRequest


def span_name(job: Job) -> str:
    return f"{_operation(job)} {job.model.card.model}"


def request_attributes(job: Job, request_id: str) -> dict[str, AttributeValue]:
    spec, is_json = job.specs[0], job.constraint is not None and job.constraint.is_json
    return {
        "gen_ai.operation.name": _operation(job),
        "gen_ai.provider.name": "stanchion",
        "gen_ai.output.type": "json" if is_json else "text",
        "gen_ai.request.model": job.model.card.model,
        "gen_ai.request.max_tokens": spec.max_tokens,
        "gen_ai.request.temperature": spec.sampling.temperature,
        "gen_ai.request.top_p": spec.sampling.top_p,
        "gen_ai.request.top_k": spec.sampling.top_k,
        "gen_ai.request.seed": spec.sampling.seed,
        "gen_ai.request.stream": job.request.stream,
        "gen_ai.request.choice.count": job.request.n,
        "gen_ai.response.id": request_id,
        "gen_ai.response.model": job.model.card.model,
    }


def response_attributes(run: Run) -> dict[str, AttributeValue]:
    usage = run.usage()
    return {
        "gen_ai.response.finish_reasons": run.finish_reasons,
        "gen_ai.usage.input_tokens": usage.num_prompt_tokens,
        "gen_ai.usage.output_tokens": usage.num_completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.num_cached_tokens,
    }


def pooling_attributes(job: PoolingJob, request_id: str) -> dict[str, AttributeValue]:
    return {
        "gen_ai.operation.name": job.operation,
        "gen_ai.provider.name": "stanchion",
        "gen_ai.request.model": job.model.card.model,
        "gen_ai.response.id": request_id,
        "gen_ai.usage.input_tokens": job.num_tokens,
    }


def _operation(job: Job) -> str:
    return "chat" if isinstance(job.request, ChatRequest) else "text_completion"
