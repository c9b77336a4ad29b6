"""An adapter that an admin loaded outlives the worker that read it, and the gateway."""

import pytest

from tests.adapters import write_adapter
from tests.checkpoints import smollm2_folder
from tests.harness import streams
from tests.harness.fleet import kill, open_fleet
from tests.harness.servers import wait_until

ENV = {
    "STANCHION_THREADS": "1",
    "STANCHION_KV_CACHE_MEMORY": "64MiB",
    "STANCHION_ENABLE_LORA": "1",
    "STANCHION_ADMIN_KEY": "admin",
}


@pytest.mark.slow
def test_a_stream_goes_on_with_its_adapter_on_a_worker_that_never_saw_it(tmp_path):
    def load(seed):
        path = write_adapter(smollm2_folder(), tmp_path / str(seed), seed=seed, strength=0.6)
        body = {"lora_name": "sql", "lora_path": str(path), "load_inplace": True}
        reply = fleet.http.post("/v1/load_lora_adapter", json=body, headers={"x-api-key": "admin"})
        assert reply.is_success, reply.text

    def stream():
        fields = {"seed": 1, "max_tokens": 200, "ignore_eos": True}
        return streams.Stream(fleet, "Once upon a time", model="sql", **fields)

    with open_fleet(tmp_path, ENV, stores=True) as fleet:
        [first] = fleet.ensure().alive("worker")
        load(seed=1)
        replaced = stream().result()
        load(seed=0)
        expected = stream().result()
        assert expected != replaced

        fleet.ensure(worker=2)
        running = stream()
        running.wait_for_chunks()
        assert fleet.busiest_worker() is first  # which holds the adapter
        kill(first)
        assert running.result() == expected
        assert fleet.metric("stanchion_failovers_total", reason="worker_lost") == 1

        load(seed=1)
        kill(*fleet.alive("gateway"))
        fleet.ensure()
        wait_until(lambda: "sql" in [each.id for each in fleet.client.models.list()], "the list")
        assert stream().result() == replaced
