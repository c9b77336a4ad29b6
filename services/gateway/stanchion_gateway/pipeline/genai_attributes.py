"""OpenTelemetry's GenAI attributes, as of semantic conventions 1.41. They are not yet stable.

No text of a request or an answer goes into a span, so stop sequences are left out.
"""

from opentelemetry.trace import Span

from stanchion_gateway.pipeline.encoder_plan import EncoderPlan
from stanchion_gateway.pipeline.events import Run
from stanchion_gateway.pipeline.plan import Plan
from stanchion_gateway.pipeline.tasks import Chat


def describe_plan(span: Span, plan: Plan | EncoderPlan, request_id: str) -> None:
    if isinstance(plan, EncoderPlan):
        operation, model = plan.task.operation, plan.card.model
        span.set_attribute("gen_ai.usage.input_tokens", plan.num_tokens)
    else:
        operation = "chat" if isinstance(plan.task.prompt, Chat) else "text_completion"
        model, spec, constraint = plan.model.card.model, plan.specs[0], plan.constraint
        span.set_attributes(
            {
                "gen_ai.output.type": "json" if constraint and constraint.is_json else "text",
                "gen_ai.request.max_tokens": spec.max_tokens,
                "gen_ai.request.temperature": spec.sampling.temperature,
                "gen_ai.request.top_p": spec.sampling.top_p,
                "gen_ai.request.top_k": spec.sampling.top_k,
                "gen_ai.request.seed": spec.sampling.seed,
                "gen_ai.request.stream": plan.task.is_streamed,
                "gen_ai.request.choice.count": plan.task.n,
                "gen_ai.response.model": model,
            }
        )
    span.update_name(f"{operation} {model}")
    span.set_attributes({"gen_ai.operation.name": operation, "gen_ai.provider.name": "stanchion"})
    span.set_attributes({"gen_ai.request.model": model, "gen_ai.response.id": request_id})


def describe_run(span: Span, run: Run) -> None:
    usage = run.usage()
    span.set_attribute("gen_ai.response.finish_reasons", run.finish_reasons)
    span.set_attribute("gen_ai.usage.input_tokens", usage.num_prompt_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", usage.num_completion_tokens)
    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.num_cached_tokens)
