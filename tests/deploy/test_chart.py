"""The Helm chart, on a real API server, and its containers as local processes."""

import json

import pytest
import yaml

from stanchion import __version__
from stanchion.settings import ServeSettings
from stanchion_gateway.settings import GatewaySettings
from tests.deploy.programs import ProgramError, run
from tests.deploy.release import CHART, POOL, LocalPods, environment, install, secrets_in
from tests.harness.monitoring import FILES, metric_names
from tests.harness.servers import MODEL, wait_until

EVERYTHING = {
    "workers": [
        POOL
        | {
            "servedModelName": ["small", "alias"],
            "autoscaling": {"maxReplicas": 4, "sequencesPerWorker": 16},
        },
        {
            "name": "sixteen-letters1",
            "model": "/cache/llama",
            "servedModelName": "llama",
            "speculativeConfig": {"model": "/cache/small", "num_speculative_tokens": 4},
            "device": "npu",
            "deviceResource": "huawei.com/ascend-1980",
            "cacheClaim": "models",
            "surge": False,
            "supplementalGroups": [1000],
            "nodeSelector": {"accelerator": "ascend"},
            "tolerations": [{"operator": "Exists"}],
            "env": {"STANCHION_MAX_NUM_SEQS": 1000000, "STANCHION_SPECULATION": False},
        },
    ],
    "image": {"pullSecrets": ["registry"]},
    "apiKeysSecret": "keys",
    "keysFileSecret": "named-keys",
    "adminKeySecret": "admin",
    "accessLog": True,
    "rootPath": "/llm/",
    "service": {"tlsSecret": "certificate"},
    "huggingFaceSecret": "hub",
    "env": {"STANCHION_TLS_CA_FILE": "/tls/ca.crt", "STANCHION_MAX_NUM_SEQS": 1},
    "volumes": [{"name": "tls", "secret": {"secretName": "authority"}}],
    "volumeMounts": [{"name": "tls", "mountPath": "/tls"}],
    "nats": {"urlSecret": "our-nats"},
    "redis": {"urlSecret": "our-redis"},
    "ingress": {"enabled": True, "host": "llm.example.com", "tlsSecret": "llm", "className": "web"},
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "apps"}}}]},
    "monitoring": {
        "enabled": True,
        "labels": {"release": "watch"},
        "prometheusUrl": "http://prometheus:9090",
    },
}


def test_the_chart_passes_lint_and_has_the_packages_version():
    run("helm", "lint", "--strict", "--kube-version", "1.30.0", CHART)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"gateway": {"replica": 3}}, "replica"),
        ({"workers": [POOL | {"device": "tpu"}]}, "device"),
        ({"workers": [{"name": "main", "device": "cpu"}]}, "model"),
        ({"workers": [POOL | {"speculativeConfig": "small"}]}, "speculativeConfig"),
        ({"workers": [POOL, POOL]}, "Two worker pools are named main"),
        ({"workers": EVERYTHING["workers"]}, "needs monitoring.enabled"),
        ({"workers": [EVERYTHING["workers"][0] | {"podsPerGroup": 2}]}, "cannot have autoscaling"),
        (
            {"workers": [POOL | {"ranksPerPod": 3, "pipelineStages": 2}]},
            "multiple of pipelineStages",
        ),
        ({"workers": [POOL | {"expertParallel": "yes"}]}, "expertParallel"),
        ({"apiKeys": ["a"], "apiKeysSecret": "b"}, "not both"),
        ({"apiKeys": [""]}, "apiKeys"),
        ({"rootPath": "https://example.com/llm"}, "rootPath"),
        ({"rootPath": "/llm/../admin"}, "rootPath"),
        ({"accessLog": "-"}, "accessLog"),
        ({"workers": [POOL | {"servedModelName": []}]}, "servedModelName"),
        ({"workers": [POOL | {"servedModelName": ["a", ""]}]}, "servedModelName"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, values, complaint):
    (path := tmp_path / "values.json").write_text(json.dumps(values))
    with pytest.raises(ProgramError, match=complaint):
        run("helm", "template", CHART, "--values", path)


@pytest.mark.parametrize(
    ("device", "limits"),
    [("cpu", {}), ("cuda", {"nvidia.com/gpu": "1"}), ("npu", {"huawei.com/Ascend910": "1"})],
)
def test_it_installs_and_upgrades_under_the_restricted_standard(cluster, device, limits):
    values = {"workers": [POOL | {"device": device}], "apiKeys": ["key"]}
    pods = install(cluster, device, values)
    [worker] = pods["worker-main"]["containers"]
    assert worker["image"] == f"stanchion-worker-{device}:{__version__}"
    assert worker["resources"].get("limits", {}) == limits
    assert cluster.admit(device, pods["gateway"] | {"hostNetwork": True}).status_code == 403

    def rolled_by(changes):
        before = cluster.deployments(device)
        values.update(changes)
        cluster.helm(device, "upgrade", "stanchion", CHART, values=values)
        return {
            name.removeprefix("stanchion-")
            for name, after in cluster.deployments(device).items()
            if after["spec"]["template"] != before[name]["spec"]["template"]
        }

    credentials = secrets_in(cluster, device)
    assert len({credentials[f"stanchion-{each}"]["password"] for each in ("nats", "redis")}) == 2
    settings = credentials["stanchion-nats"]["server.conf"]
    assert f"max_file_store: {5 * 2**30}, sync_interval: always" in settings
    services = {"gateway", "scheduler", "grammar", "worker-main"}
    assert rolled_by({"image": {"tag": "next"}}) == services
    assert secrets_in(cluster, device) == credentials
    assert rolled_by({"apiKeys": ["key", "another"]}) == {"gateway"}


def test_every_option_at_once_under_the_longest_names(cluster):
    pods = install(cluster, "everything", EVERYTHING, release="r" * 53)
    assert not secrets_in(cluster, "everything")
    assert pods.keys().isdisjoint({"nats", "redis"})
    theirs = {"our-nats": {"url": "tls://ours"}, "hub": {"token": "hf"}}
    ascend = pods["worker-sixteen-letters1"]
    assert ascend["containers"][0]["resources"]["limits"] == {"huawei.com/ascend-1980": "1"}
    assert (
        environment(ascend, theirs).items()
        >= {
            "STANCHION_NATS_URL": "tls://ours",
            "STANCHION_MAX_NUM_SEQS": "1000000",
            "STANCHION_SPECULATION": "false",
            "STANCHION_SPECULATIVE_CONFIG": '{"model":"/cache/small","num_speculative_tokens":4}',
            "STANCHION_TLS_CA_FILE": "/tls/ca.crt",
            "HF_TOKEN": "hf",
        }.items()
    )

    def only(plural, api="api/v1"):
        [found] = cluster.objects("everything", plural, api).values()
        return found

    services = cluster.objects("everything", "services")
    [route] = only("ingresses", "apis/networking.k8s.io/v1")["spec"]["rules"][0]["http"]["paths"]
    [port] = services[route["backend"]["service"]["name"]]["spec"]["ports"]
    assert (route["path"], port["appProtocol"]) == ("/llm", "https")
    monitor = only("servicemonitors", "apis/monitoring.coreos.com/v1")
    wanted = monitor["spec"]["selector"]["matchLabels"].items()
    [job] = [name for name, s in services.items() if wanted <= s["metadata"]["labels"].items()]
    assert monitor["metadata"]["labels"]["release"] == "watch"
    rules = only("prometheusrules", "apis/monitoring.coreos.com/v1")["spec"]
    assert rules == yaml.safe_load((FILES / "alerts.yaml").read_text())
    assert only("configmaps")["data"]["stanchion.json"] == (FILES / "dashboard.json").read_text()
    scaler = only("scaledobjects", "apis/keda.sh/v1alpha1")["spec"]
    assert scaler["scaleTargetRef"]["name"] in cluster.deployments("everything")
    query = scaler["triggers"][0]["metadata"]["query"]
    assert metric_names(query) == {"vllm:num_requests_waiting", "vllm:num_requests_running"}
    assert f'job="{job}", model_name="small"' in query

    def holders(secret):
        return {name for name, pod in pods.items() if f'ame": "{secret}"' in json.dumps(pod)}

    assert holders("admin") == {"gateway"}
    assert holders("keys") == holders("named-keys") == holders("certificate") == {"gateway", "test"}
    assert "tls.key" not in json.dumps(pods["test"])


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ([{}, {}], [MODEL]),
        ([{"servedModelName": "b,c"}, {"servedModelName": ["a", "alias"]}], ["a", "b,c"]),
        ([{"servedModelName": "a"}, {"replicas": 0}], ["a"]),
        ([{"replicas": 0}], []),
        ([{"replicas": 0, "autoscaling": {"maxReplicas": 2, "sequencesPerWorker": 1}}], [MODEL]),
        ([{"servedModelName": "a", "env": {"STANCHION_SERVED_MODEL_NAME": "b"}}], ["b"]),
        ([{"env": {"STANCHION_SERVED_MODEL_NAME": '["a", "alias"]'}}], ["a"]),
    ],
)
def test_gateways_expect_the_models_of_the_pools_that_have_pods(tmp_path, pools, expected):
    workers = [POOL | pool | {"name": f"pool{number}"} for number, pool in enumerate(pools)]
    values = {"workers": workers, "monitoring": EVERYTHING["monitoring"]}
    (path := tmp_path / "values.json").write_text(json.dumps(values))
    only = "--show-only", "templates/gateway.yaml"
    objects = yaml.safe_load_all(run("helm", "template", CHART, "--values", path, *only))
    [deployment] = [each for each in objects if each and each["kind"] == "Deployment"]
    env = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    given = [each["value"] for each in env if each["name"] == "STANCHION_EXPECTED_MODELS"]
    assert GatewaySettings(expected_models=given).expected_models == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"ranksPerPod": 4}, (4, 1, False)),
        ({"ranksPerPod": 2, "pipelineStages": 2}, (1, 2, False)),
        (
            {"ranksPerPod": 8, "podsPerGroup": 2, "pipelineStages": 2, "expertParallel": True},
            (8, 2, True),
        ),
    ],
)
def test_a_groups_ranks_are_divided_among_its_stages(tmp_path, keys, expected):
    (path := tmp_path / "values.json").write_text(json.dumps({"workers": [POOL | keys]}))
    only = "--show-only", "templates/workers.yaml"
    objects = yaml.safe_load_all(run("helm", "template", CHART, "--values", path, *only))
    pods = [x["spec"]["template"] for x in objects if x and "template" in x["spec"]]
    assert len(pods) == keys.get("podsPerGroup", 1)
    for pod in pods:
        env = pod["spec"]["containers"][0]["env"]
        given = {x["name"][10:].lower(): x["value"] for x in env if "PARALLEL" in x["name"]}
        told = ServeSettings(model="m", **given)
        sizes = told.tensor_parallel_size, told.pipeline_parallel_size
        assert (*sizes, told.enable_expert_parallel) == expected
        assert pod["spec"].get("shareProcessNamespace", False) == (told.num_ranks > 1)


def test_the_pods_of_a_group_are_told_of_each_other_and_can_meet(cluster):
    pool = POOL | {"device": "npu", "replicas": 3, "ranksPerPod": 8, "podsPerGroup": 2}
    install(cluster, "groups", {"workers": [pool]})
    sets = cluster.objects("groups", "statefulsets", "apis/apps/v1")
    service = cluster.objects("groups", "services")["stanchion-worker-main"]["spec"]
    policies = cluster.objects("groups", "networkpolicies", "apis/networking.k8s.io/v1")
    policy = policies["stanchion-worker-main"]["spec"]
    assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    fields = {"status.podIP": "10.0.0.7", "metadata.labels['apps.kubernetes.io/pod-index']": "2"}

    told = {}
    for name, each in sets.items():
        spec, pod = each["spec"], each["spec"]["template"]
        assert (spec["replicas"], spec["serviceName"]) == (3, "stanchion-worker-main")
        assert cluster.admit("groups", pod["spec"]).is_success
        for selector in (service["selector"], policy["podSelector"]["matchLabels"]):
            assert selector.items() <= pod["metadata"]["labels"].items()
        [container], env = pod["spec"]["containers"], {}
        assert container["resources"]["limits"] == {"huawei.com/Ascend910": "8"}
        for variable in container["env"]:  # as the kubelet does: each may name earlier ones
            path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
            value = variable.get("value") or fields.get(path, "nats://secret")
            for earlier, text in env.items():
                value = value.replace(f"$({earlier})", text)
            env[variable["name"]] = value
        ours = {k[10:].lower(): v for k, v in env.items() if k.startswith("STANCHION_")}
        settings = ServeSettings(**ours)
        told[name] = settings.local_ranks, settings.master_addr
    assert told == {
        "stanchion-worker-main-h0": (range(8), "10.0.0.7"),
        "stanchion-worker-main-h1": (
            range(8, 16),
            "stanchion-worker-main-h0-2.stanchion-worker-main",
        ),
    }


def test_selectors_find_their_pods_and_grace_periods_fit_a_drain(cluster):
    pods = install(cluster, "selectors", {"drainSeconds": 300})
    templates = [d["spec"]["template"] for d in cluster.deployments("selectors").values()]

    def selected(selector):
        labels = [template["metadata"]["labels"] for template in templates]
        return {x["app.kubernetes.io/component"] for x in labels if selector.items() <= x.items()}

    ours = {"gateway", "scheduler", "grammar", "worker-default"}
    services = cluster.objects("selectors", "services")
    assert {name: selected(service["spec"]["selector"]) for name, service in services.items()} == {
        "stanchion-metrics": ours,
        **{f"stanchion-{each}": {each} for each in ("gateway", "nats", "redis")},
    }
    budgets = cluster.objects("selectors", "poddisruptionbudgets", "apis/policy/v1").values()
    assert {c for b in budgets for c in selected(b["spec"]["selector"]["matchLabels"])} == ours
    [policy] = cluster.objects("selectors", "networkpolicies", "apis/networking.k8s.io/v1").values()
    assert selected(policy["spec"]["podSelector"]["matchLabels"]) == ours | {"nats", "redis"}
    [to_the_bus] = [rule for rule in policy["spec"]["ingress"] if len(rule["ports"]) == 2]
    assert selected(to_the_bus["from"][0]["podSelector"]["matchLabels"]) == ours

    for name in ours:
        env = environment(pods[name], secrets_in(cluster, "selectors"))
        assert {v.removeprefix("STANCHION_").lower() for v in env} <= {*ServeSettings.model_fields}
        hook = pods[name]["containers"][0].get("lifecycle", {}).get("preStop")
        assert bool(hook) == (name == "gateway")
        needed_s = int(env["STANCHION_DRAIN_TIMEOUT"]) + (hook["sleep"]["seconds"] if hook else 0)
        assert pods[name]["terminationGracePeriodSeconds"] > needed_s >= 300


def test_its_containers_pass_their_probes_and_the_helm_test(cluster, tmp_path):
    pods = install(cluster, "local", {"apiKeys": ["first", "second"]})
    with LocalPods(tmp_path, cluster, "local", pods) as local:
        running = local.start_all()
        assert all(local.passes(container, "livenessProbe") for container in running.values())
        assert local.start_pod("test").process.wait(200) == 0
        assert f'{MODEL}: {{"ok":' in local.log.replace("{ ", "{")
        assert running["gateway"].status("/v1/models", 8000) == 401
        assert "Redis" not in "".join(x for x in local.log.splitlines() if '"warning"' in x)

        gateway = running["gateway"]
        running["worker-default"].stop()
        wait_until(lambda: gateway.status("/health") == 503, "the gateway to miss the worker")
        assert local.passes(gateway, "readinessProbe")

        worker = local.start_pod("worker-default")
        local.await_probe(worker, "startupProbe")
        assert local.passes(worker, "livenessProbe")
        local.await_probe(worker, "readinessProbe")
        wait_until(lambda: gateway.status("/health") == 200, "the gateway to find the worker")
