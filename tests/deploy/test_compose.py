"""docker-compose.yml as Compose reads it, and its containers as local processes."""

import json
import os
import re
import signal

import httpx
import pytest
import yaml

from tests.deploy.local_containers import LocalContainers
from tests.deploy.programs import ROOT, run
from tests.harness.fleet import FAKE
from tests.harness.monitoring import dashboard_queries
from tests.harness.servers import Server, is_listening, wait_until

OURS = {"gateway", "scheduler", "grammar", "worker"}
SCHEMA = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 30, "maxItems": 30}


def services(*arguments, **variables):
    env = {name: os.environ[name] for name in ("PATH", "HOME")} | variables
    command = "docker-compose", *arguments, "config", "--format", "json"
    return json.loads(run(*command, env=env))["services"]


def test_the_default_stack_is_hardened_and_publishes_only_the_gateway():
    stack = services()
    assert stack.keys() == OURS | {"nats", "redis"}
    assert [name for name, service in stack.items() if "ports" in service] == ["gateway"]
    assert stack["gateway"]["ports"][0]["host_ip"] == "127.0.0.1"
    for service in stack.values():
        assert service["restart"] == "unless-stopped"
        assert service["read_only"]
        assert "container_name" not in service  # which would forbid --scale


@pytest.mark.parametrize(
    ("profile", "added"),
    [
        ("cuda", {"worker-cuda"}),
        ("npu", {"worker-npu"}),
        ("observability", {"collector", "jaeger", "prometheus", "grafana"}),
    ],
)
def test_a_profile_adds_its_services(profile, added):
    assert services("--profile", profile).keys() - services().keys() == added


def test_every_target_and_mounted_file_exists():
    targets = re.findall(r"^FROM .* AS (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    stack = services("--profile", "*")
    built = {s["image"]: s["build"]["target"] for s in stack.values() if "build" in s}
    assert len(built) == 6
    for image, target in built.items():
        assert (image, target in targets) == (f"stanchion-{target}", True)  # the chart's names
    sources = [mount["source"] for s in stack.values() for mount in s.get("volumes", [])]
    ours = [ROOT / source for source in sources if source.startswith(str(ROOT))]
    assert len(ours) == 7
    assert all(path.is_file() for path in ours)
    scrape = yaml.safe_load((ROOT / "docker/observability/prometheus.yaml").read_text())
    [discovery] = scrape["scrape_configs"][0]["dns_sd_configs"]
    assert set(discovery["names"]) == {name for name, s in stack.items() if "build" in s}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The stack with three workers, on the fake backend, once every health check passes."""
    stack = services(WORKERS="3")
    with LocalContainers(tmp_path_factory.mktemp("compose"), {"nats:4222", "redis:6379"}) as local:
        for name, service in stack.items():
            env = {k: v for k, v in service.get("environment", {}).items() if v is not None}
            command = ["stanchion"] * (name in OURS) + service["command"]
            mounts = [each for each in service.get("volumes", []) if each["type"] == "bind"]
            files = {each["target"]: (ROOT / each["source"]).read_text() for each in mounts}
            for _ in range(service.get("deploy", {}).get("replicas", 1)):
                local.start(name, command, env | FAKE, files)
        for each in local.containers:
            _, *check = stack[each.name]["healthcheck"]["test"]
            local.wait_until(each, lambda each=each, check=check: local.execute(each, check) == 0)
        local.url = f"http://127.0.0.1:{local.ports[8000]}"
        yield local


def ask(local, schema=SCHEMA):
    body = {"prompt": "Numbers:", "max_tokens": 400, "structured_outputs": {"json": schema}}
    return httpx.post(f"{local.url}/v1/completions", json=body, timeout=200, trust_env=False)


def test_three_workers_join_and_answer_under_a_schema(local):
    numbers = json.loads(ask(local).json()["choices"][0]["text"])
    assert (len(numbers), set(numbers) <= {1, 2}) == (30, True)
    fleet = httpx.get(f"{local.url}/fleet", trust_env=False).json()["services"]
    assert [each["state"] for each in fleet if each["role"] == "worker"] == ["ready"] * 3


def test_jetstream_syncs_before_it_acknowledges(local):
    report = httpx.get(f"http://127.0.0.1:{local.ports[8222]}/jsz", trust_env=False).json()
    assert report["config"]["sync_always"]


def test_a_foreign_host_is_refused_unless_there_is_a_key_or_an_address_to_bind(local):
    def status(host):
        return httpx.get(f"{local.url}/fleet", headers={"host": host}, trust_env=False).status_code

    assert [status(host) for host in ("localhost", "gateway:8000", "other.test")] == [200, 200, 403]
    for name, value, hosts in [
        ("BIND", "0.0.0.0", "0.0.0.0,gateway"),
        ("BIND", "127.0.0.1", "127.0.0.1,gateway"),
        ("STANCHION_API_KEY", "key", "localhost,*,gateway"),
        ("VLLM_API_KEY", "key", "localhost,*,gateway"),
    ]:
        environment = services(**{name: value})["gateway"]["environment"]
        assert environment["STANCHION_ALLOWED_HOSTS"] == hosts


class Prometheus(Server):
    def command(self):
        folder, address = self.arguments[0], f"--web.listen-address=127.0.0.1:{self.port}"
        return [
            *("prometheus", address, f"--config.file={folder}/prometheus.yaml"),
            f"--storage.tsdb.path={folder}/data",
        ]

    def query(self, text):
        url = f"http://127.0.0.1:{self.port}/api/v1/query"
        response = httpx.get(url, params={"query": text}, trust_env=False)
        return response.status_code != 503 and response.raise_for_status().json()["data"]["result"]


def test_prometheus_scrapes_every_service_and_fills_every_panel(local, tmp_path):
    assert ask(local).is_success
    assert ask(local, {"type": "no such type"}).status_code == 400
    targets = [f"127.0.0.1:{each.ports[9000]}" for each in local.containers if each.name in OURS]
    job = {
        "job_name": "stanchion",
        "scrape_interval": "1s",
        "static_configs": [{"targets": targets}],
    }
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    with Prometheus(tmp_path) as prometheus:
        wait_until(lambda: len(prometheus.query("up == 1") or []) == 6, "six targets")
        for query in dashboard_queries():
            text = query.replace("$__rate_interval", "1m").replace("$model", ".*")
            wait_until(lambda text=text: prometheus.query(text), text, 30)


def test_it_stops_cleanly_and_the_health_check_notices(local):
    def stop(container):
        container.process.send_signal(signal.SIGTERM)
        assert container.process.wait(60) == 0

    [gateway] = [each for each in local.containers if each.name == "gateway"]
    for container in local.containers:
        if container.name in OURS - {"gateway"}:
            stop(container)
    wait_until(lambda: local.execute(gateway, ["healthcheck"]) == 1, "the check to fail")
    stop(gateway)
    assert not is_listening(local.ports[8000])
