"""Runs a pooling job on the fleet, as any other sequences run, and writes its reply."""

import time
from contextlib import closing
from typing import Any

import numpy as np

from stanchion_gateway.dispatch.fleet import Fleet
from stanchion_gateway.pipeline.encoder_plan import PoolingJob
from stanchion_gateway.pipeline.vectors import Vectors


async def compute(fleet: Fleet, job: PoolingJob, *, tenant: str, request_id: str) -> Vectors:
    """Whatever still runs is freed on cancellation."""
    packed = [b""] * len(job.specs)
    generation = await fleet.generate(job.model, job.specs, tenant=tenant, request_id=request_id)
    with closing(generation):
        while not generation.is_finished:
            for update in await generation.read():
                packed[update.index] = update.vector
    return np.frombuffer(b"".join(packed), "<f4").reshape(len(packed), -1)


def reply(job: PoolingJob, vectors: Vectors, request_id: str) -> dict[str, Any]:
    return {
        "id": request_id,
        "object": "list",
        "created": int(time.time()),
        "model": job.model.card.model,
        **job.write(vectors),
        "usage": {"prompt_tokens": job.num_tokens, "total_tokens": job.num_tokens},
    }
