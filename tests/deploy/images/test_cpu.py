"""The four images of the default stack."""

import json
from contextlib import ExitStack

import httpx
import pytest

from tests.deploy.images.question import ask
from tests.deploy.images.torch_index import PINS
from tests.deploy.programs import ProgramError
from tests.harness.collector import Collector
from tests.harness.servers import MODEL, Nats, Redis, free_port, wait_until

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def images(buildah):
    return {each: buildah.build(each) for each in ("scheduler", "gateway", "worker-cpu", "grammar")}


@pytest.mark.parametrize("target", ["gateway", "scheduler"])
def test_a_small_image_has_no_torch_and_says_so_to_a_worker(buildah, images, target):
    with buildah.container(images[target]) as container:
        assert container.packages().keys().isdisjoint({"torch", "transformers", "xgrammar"})
        with pytest.raises(ProgramError, match="`stanchion worker` needs xgrammar"):
            container.execute("stanchion", "worker", "model")


def test_the_worker_has_nothing_of_cuda(buildah, images):
    with buildah.container(images["worker-cpu"]) as container:
        packages = container.packages()
    assert packages["torch"] == f"{PINS['torch']}+cpu"
    assert [name for name in packages if name.startswith(("cuda", "nvidia", "triton"))] == []


def test_the_worker_serves_by_itself_as_its_user(buildah, images):
    port = free_port()
    with buildah.container(images["worker-cpu"]) as container:
        assert container.execute("id", "-u") == "10001"
        container.start("serve", MODEL, "--port", port, "--backend", "cpu")
        container.wait_until_healthy()
        assert "Paris" in ask(port)
        assert container.stop() == 0
        assert container.written_folders() - {"tmp"} == {"cache"}


def test_the_four_images_answer_under_a_schema_and_stop_cleanly(buildah, images):
    port = free_port()
    with Nats() as nats, Redis() as redis, Collector() as collector, ExitStack() as stack:
        env = collector.env | {  # so that each loads the exporter too
            "STANCHION_NATS_URL": nats.url,
            "STANCHION_REDIS_URL": redis.url,
            "STANCHION_PORT": port,
            "STANCHION_MODEL": MODEL,
        }
        fleet = {
            target: stack.enter_context(buildah.container(image, **env))
            for target, image in images.items()
        }
        for container in fleet.values():
            container.start()
        for container in fleet.values():
            container.wait_until_healthy()

        schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
        assert json.loads(ask(port, response_format=schema)).keys() == {"city"}
        assert "<script>" in httpx.get(f"http://127.0.0.1:{port}/", trust_env=False).text

        gateway = fleet.pop("gateway")
        assert [container.stop() for container in fleet.values()] == [0, 0, 0]
        wait_until(lambda: not gateway.is_healthy(), "the gateway's check to fail")
        assert gateway.stop() == 0
        for container in (gateway, *fleet.values()):
            assert container.written_folders() <= {"cache", "tmp"}
