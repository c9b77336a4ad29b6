"""A real Kubernetes API server on loopback. It has no nodes or controllers, so no pod runs."""

import contextlib
import json
import secrets
import ssl
import subprocess

import httpx
import yaml

from tests.deploy.programs import run
from tests.harness.servers import free_port, wait_until

# Stand-ins without the operators' schemas: they show that an object is sent, not that it is right.
CUSTOM_KINDS = [
    ("monitoring.coreos.com", "v1", "ServiceMonitor"),
    ("monitoring.coreos.com", "v1", "PrometheusRule"),
    ("keda.sh", "v1alpha1", "ScaledObject"),
]


class Cluster:
    def __init__(self, http, folder):
        self.http, self._folder = http, folder

    def add_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        body = {"metadata": {"name": name, "labels": labels}}
        self.http.post("/api/v1/namespaces", json=body).raise_for_status()

    def helm(self, namespace, *arguments, values=None):
        if values is not None:
            (path := self._folder / "values.json").write_text(json.dumps(values))
            arguments += ("--values", path)
        config = self._folder / "kubeconfig"
        return run("helm", *arguments, "--kubeconfig", config, "--namespace", namespace)

    def objects(self, namespace, plural, api="api/v1"):
        """By name."""
        items = self.http.get(f"/{api}/namespaces/{namespace}/{plural}").json()["items"]
        return {item["metadata"]["name"]: item for item in items}

    def deployments(self, namespace):
        return self.objects(namespace, "deployments", "apis/apps/v1")

    def admit(self, namespace, pod_spec):
        """The pod standard is enforced on pods, and here no controller makes any."""
        body = {"metadata": {"name": "trial"}, "spec": pod_spec}
        return self.http.post(f"/api/v1/namespaces/{namespace}/pods?dryRun=All", json=body)

    def define(self, group, version, kind):
        plural = f"{kind.lower()}s"
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": anything}}],
        }
        body = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.http.post(path, json=body).raise_for_status()
        wait_until(lambda: self.http.get(f"/apis/{group}/{version}/{plural}").is_success, kind)


@contextlib.contextmanager
def open_cluster(folder):
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, key = free_port(), secrets.token_hex(16), folder / "accounts.key"
    url, certificate = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    commands = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": etcd,
            "advertise-client-urls": etcd,
            "listen-peer-urls": peer,
            "unsafe-no-fsync": "true",
        },
        "kube-apiserver": {
            "etcd-servers": etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-account-issuer": url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
        },
    }
    config = {
        "current-context": "local",
        "contexts": [{"name": "local", "context": {"cluster": "local", "user": "admin"}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "clusters": [
            {"name": "local", "cluster": {"server": url, "certificate-authority": str(certificate)}}
        ],
    }
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
    (folder / "kubeconfig").chmod(0o600)

    with contextlib.ExitStack() as stack:
        for program, flags in commands.items():
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            arguments = [f"--{name}={value}" for name, value in flags.items()]
            process = subprocess.Popen([program, *arguments], stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        def connect():
            assert process.poll() is None, (folder / "kube-apiserver.log").read_text()
            with contextlib.suppress(OSError, httpx.TransportError):
                trust = ssl.create_default_context(cafile=certificate)
                headers = {"authorization": f"Bearer {token}"}
                options = {"headers": headers, "verify": trust, "trust_env": False, "timeout": 60}
                if httpx.get(f"{url}/readyz", **options).is_success:
                    return httpx.Client(base_url=url, **options)
            return None

        cluster = Cluster(stack.enter_context(wait_until(connect, "the API server")), folder)
        for kind in CUSTOM_KINDS:
            cluster.define(*kind)
        yield cluster
