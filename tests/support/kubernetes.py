"""A real kube-apiserver over etcd, on loopback. There is no node: a test runs a Job's command itself."""

import base64
import json
import os
import shutil
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from support import needs, s3, wait_for


class Cluster:
    def __init__(self, folder, port):
        self.config = folder / "kubeconfig"
        url, authority = f"https://127.0.0.1:{port}", folder / "certificates/apiserver.crt"
        wait_for(lambda: authority.exists() and authority.stat().st_size, 120)
        context = ssl.create_default_context(cafile=authority)
        self.api = httpx.Client(base_url=url, verify=context, headers={"Authorization": "Bearer admin"}, timeout=30)
        config = {
            "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": str(authority)}}],
            "users": [{"name": "u", "user": {"token": "worker"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        }
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "x", **config}))

    def is_up(self):
        with suppress(httpx.HTTPError):
            return self.api.get("/readyz").is_success

    def create(self, item):
        """Create an object, refusing any field that Kubernetes does not know."""
        group = "api/v1" if item["apiVersion"] == "v1" else f"apis/{item['apiVersion']}"
        namespace = f"namespaces/{item['metadata']['namespace']}/" if "namespace" in item["metadata"] else ""
        answer = self.api.post(f"/{group}/{namespace}{item['kind'].lower()}s?fieldValidation=Strict", json=item)
        assert answer.is_success, answer.text

    def jobs(self, namespace):
        jobs = self.api.get(f"/apis/batch/v1/namespaces/{namespace}/jobs").json()["items"]
        return sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"])

    def environment_of(self, job):
        """What a node would give the Job's container."""
        (container,) = job["spec"]["template"]["spec"]["containers"]
        variables = {}
        for source in container["envFrom"]:
            path = f"/api/v1/namespaces/{job['metadata']['namespace']}/secrets/{source['secretRef']['name']}"
            secret = self.api.get(path).raise_for_status().json()["data"]
            variables |= {name: base64.b64decode(value).decode() for name, value in secret.items()}
        return variables | {entry["name"]: entry.get("value", "") for entry in container["env"]}


@contextmanager
def cluster(folder):
    """The kubeconfig is that of the service account of `deployments/kubernetes.yaml`, with only its Role's rights."""
    needs(shutil.which("kube-apiserver") and shutil.which("etcd"), "kube-apiserver and etcd are not installed")
    client_port, peer_port, port = s3.free_ports(3)
    clients, peers = (f"http://127.0.0.1:{own}" for own in (client_port, peer_port))
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    (folder / "key.pem").write_bytes(key)
    (folder / "tokens.csv").write_text(
        "admin,admin,1,system:masters\nworker,system:serviceaccount:lmkiln:lmkiln-worker,2\n"
    )
    etcd = ["etcd", "--data-dir=etcd", f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    etcd += [
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server = ["kube-apiserver", f"--etcd-servers={clients}", "--bind-address=127.0.0.1", f"--secure-port={port}"]
    server += ["--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none", "--cert-dir=certificates"]
    server += ["--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--service-cluster-ip-range=10.0.0.0/24"]
    server += [f"--service-account-{name}-file=key.pem" for name in ("key", "signing-key")]
    server += ["--service-account-issuer=https://127.0.0.1"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "cluster.log").open("ab"))
        for command in (etcd, server):
            process = subprocess.Popen(command, cwd=folder, env=os.environ, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
        running = Cluster(folder, port)
        wait_for(running.is_up, 120, every=0.5)
        yield running
