"""A traced attempt's two spans at a worker: up to its first token, and from there on."""

from stanchion_shared.service.holdings import Held
from stanchion_shared.telemetry.tracing import Tracer
from stanchion_shared.wire.messages import Output


def begin_prefill(tracer: Tracer, entry: Held) -> None:
    attributes: dict[str, str | int] = {
        "stanchion.sequence_id": entry.attempt.sequence_id,
        "stanchion.tokens": entry.attempt.num_tokens,
    }
    entry.span = tracer.follow("prefill", entry.headers, attributes)


def note_output(tracer: Tracer, entry: Held, output: Output) -> None:
    num_resumed = len(entry.attempt.output_ids)
    if output.position == num_resumed:
        entry.span.set_attribute("stanchion.cached_tokens", output.num_cached_tokens)
        if output.finish_reason is None:
            entry.span.end()
            attributes = {"stanchion.sequence_id": output.sequence_id}
            entry.span = tracer.follow("decode", entry.headers, attributes)
    elif output.finish_reason:
        num_generated = output.position + len(output.token_ids) - num_resumed
        entry.span.set_attribute("stanchion.tokens", num_generated)
