"""Work pools: creating them, and what a flow run needs on each type of pool."""

import math
import re
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound
from prefect.workers.base import BaseWorker

from ..errors import InputError, missing_extra
from ..recipes.fields import JsonDict
from ..recipes.training import ComputeConfig
from ..storage.timing import TIMING
from ..tasks.environment import NO_TELEMETRY
from . import credentials
from .needs import Needs, RecipeNeeds, largest

_WORKERS = {
    "process": "prefect.workers.process:ProcessWorker",
    "docker": "prefect_docker.worker:DockerWorker",
    "kubernetes": "prefect_kubernetes.worker:KubernetesWorker",
}
BANNED_IN_NAMES = r"[/%&><]"  # by Prefect, for work pools and deployments

_SCRATCH_DIR = "/scratch"
_CACHE_VARIABLE = "LMKILN_SCRATCH_GB"
_ONLY_FOR_TRAINING = {"gpus", "node_selector", "tolerations"}
_POD_VOLUMES = {"shm": ("/dev/shm", {"medium": "Memory"}), "scratch": (_SCRATCH_DIR, {})}  # mount point, emptyDir


def require_worker(kind: str) -> None:
    """Refuse a type of pool whose worker is not installed."""
    if not find_spec(re.split("[.:]", _WORKERS[kind])[0]):
        raise missing_extra(f"a {kind} pool", kind)


def worker_class(kind: str) -> type[BaseWorker[Any, Any, Any]]:
    """Return Prefect's worker for a type of pool."""
    require_worker(kind)
    worker: type[BaseWorker[Any, Any, Any]] = resolve_name(_WORKERS[kind])
    return worker


@dataclass(frozen=True)
class Job:
    """What a deployment's flow runs do, which decides what their containers get."""

    image: str | None
    compute: ComputeConfig | None
    """None unless they train."""
    prepares: bool
    needs: RecipeNeeds | None
    """None if the pool takes no requests, or the needs are unknown."""

    def gpus(self) -> int | str:
        return self.compute.devices if self.compute and self.compute.device != "cpu" else 0

    def container_needs(self, gpus: int) -> Needs | None:
        """Return the needs of a container that has this many GPUs."""
        if self.needs is None:
            return None
        parts = [self.needs.to_prepare()] if self.prepares else []
        if self.compute:
            cpu_ranks = 1 if self.compute.devices == "auto" else self.compute.devices
            parts.append(self.needs.to_train(gpus or cpu_ranks, on_gpus=gpus > 0))
        return largest(parts)


@dataclass(frozen=True)
class Pool:
    """A work pool that exists, or that `save` will create. `template` is its base job template."""

    name: str
    kind: str
    template: JsonDict
    exists: bool

    @classmethod
    def find(cls, client: SyncPrefectClient, name: str, kind_if_new: str) -> "Pool":
        """Read a pool, or describe a new one. `prefect work-pool create` would fetch its template from GitHub."""
        if re.search(BANNED_IN_NAMES, name) or name.lower().startswith("prefect") or not name.strip():
            raise InputError(
                f"Prefect takes no work pool called {name!r}: it may not hold / % & > < or start with `prefect`"
            )
        try:
            work_pool = client.read_work_pool(name)
        except ObjectNotFound:
            return cls(name, kind_if_new, worker_class(kind_if_new).get_default_base_job_template(), False)
        if work_pool.type not in _WORKERS:
            raise InputError(
                f"the work pool {name!r} is of type {work_pool.type}, and lmkiln's deployments run on process pools, "
                "or with --image on Docker and Kubernetes pools"
            )
        return cls(name, work_pool.type, work_pool.base_job_template, True)

    @property
    def runs_containers(self) -> bool:
        return self.kind != "process"

    def _default(self, variable: str) -> Any:
        """Return the value that the pool's owner has given a job variable, if any."""
        return self.template["variables"]["properties"].get(variable, {}).get("default")

    def mounts_folders(self) -> bool:
        """Whether its owner has given its containers folders from outside, which may hold a recipe's files."""
        if self.kind == "docker":
            return bool(self._default("volumes"))
        volumes = _pod_of(self.template).get("volumes", [])
        return any(isinstance(volume, dict) and "emptyDir" not in volume for volume in volumes)

    def completed_template(self) -> JsonDict:
        """Return the template with a place for each of lmkiln's job variables. Other deployments see no change."""
        template = deepcopy(self.template)
        if self.kind == "kubernetes":
            _add_placeholders(template, self.name)
        elif self.kind == "docker" and template["job_configuration"].get("env") == "{{ env }}":
            template["job_configuration"]["env"] = {}  # only then are references in a deployment's `env` resolved
        return template

    def save(self, client: SyncPrefectClient) -> None:
        template = self.completed_template()
        if not self.exists:
            client.create_work_pool(WorkPoolCreate(name=self.name, type=self.kind, base_job_template=template))
        elif template != self.template:
            client.update_work_pool(self.name, WorkPoolUpdate(base_job_template=template))

    def variable_names(self) -> set[str]:
        """Return the job variables that a user may give."""
        extras = {"kubernetes": {"secret"}, "docker": {"gpus"}}.get(self.kind, set())
        names = self.completed_template().get("variables", {}).get("properties", {})
        public = {name for name in names if not name.startswith("lmkiln_")}
        return (extras | public) - {"backoff_limit", "command", "image"}

    def job_variables(self, job: Job, given: JsonDict) -> JsonDict:
        """Return a deployment's job variables. `given` are the user's own, which replace lmkiln's."""
        names = self.variable_names() if job.compute else self.variable_names() - _ONLY_FOR_TRAINING
        variables = {name: value for name, value in given.items() if name in names}
        env = NO_TELEMETRY | {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(TIMING.flow_heartbeat)}
        if self.runs_containers:
            # Restarts are the automations' alone: neither Prefect's runner nor the Job starts the flow run again.
            env |= {"LMKILN_SCRATCH": _SCRATCH_DIR, "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "crash"}
            variables |= {"image": job.image, "command": "python -P -m lmkiln.deployments.container"}
        gpus = variables.pop("gpus", job.gpus())
        if self.kind == "docker":
            env |= credentials.references()
            options = _docker_options(gpus) | (self._default("container_create_kwargs") or {})
            variables["container_create_kwargs"] = options | variables.get("container_create_kwargs", {})
            variables.setdefault("auto_remove", True)
            if _is_latest(job.image or "") and not self._default("image_pull_policy"):
                variables.setdefault("image_pull_policy", "IfPossible")  # Prefect would refuse one that is only local
        elif self.kind == "kubernetes":
            gpus = 1 if gpus == "auto" else gpus
            variables = _pod_variables(gpus, variables.pop("secret", None)) | variables
            if needs := job.container_needs(gpus):
                # Left alone, the copies of the data would fill half of the node's disk.
                env[_CACHE_VARIABLE] = str(math.ceil(needs.cache / 1e9))
                cache_gb = float((env | variables.get("env", {}))[_CACHE_VARIABLE])
                variables = self._requests(needs._replace(cache=cache_gb * 1e9), variables) | variables
        return variables | {"env": env | variables.get("env", {})}

    def _requests(self, needs: Needs, given: JsonDict) -> JsonDict:
        """Return the variables that request a pod's memory and disk, except where somebody has set a size already.

        Kubernetes refuses a request above the limit, and takes a limit alone as the request too.
        """
        limits = _pod_of(self.template)["containers"][0].get("resources", {}).get("limits", {})
        requests = {}
        for name, resource, size in (
            ("memory", "memory", needs.memory),
            ("disk", "ephemeral-storage", needs.disk + needs.cache),
        ):
            has_fixed_limit = resource in limits and limits[resource] != f"{{{{ {name}_limit }}}}"
            has_limit = has_fixed_limit or given.get(f"{name}_limit") or self._default(f"{name}_limit")
            if not has_limit and not self._default(f"{name}_request"):
                requests[f"{name}_request"] = f"{math.ceil(size / 1e9)}G"
        return requests


def _is_latest(image: str) -> bool:
    """Whether an image's name has the tag `latest`, or neither a tag nor a digest."""
    return image.rpartition("/")[2].partition(":")[2] in ("", "latest")


def _docker_options(gpus: int | str) -> JsonDict:
    options: JsonDict = {"shm_size": "8g", "init": True}
    if gpus:
        count = -1 if gpus == "auto" else gpus
        options["device_requests"] = [{"Driver": "nvidia", "Count": count, "Capabilities": [["gpu"]]}]
    return options


def _pod_variables(gpus: int, secret: str | None) -> JsonDict:
    """Return the values of the placeholders that `_add_placeholders` makes, and lmkiln's settings for a Job."""
    variables: JsonDict = {"grace_seconds": TIMING.container_grace, "finished_job_ttl": 3600, "backoff_limit": 0}
    # Without the usual Secret, a pod may still have credentials from its service account.
    variables["lmkiln_secret"] = {"secretRef": {"name": secret or "lmkiln", "optional": not secret}}
    for name, (path, empty_dir) in _POD_VOLUMES.items():
        variables[f"lmkiln_{name}_volume"] = {"name": f"lmkiln-{name}", "emptyDir": empty_dir}
        variables[f"lmkiln_{name}_mount"] = {"name": f"lmkiln-{name}", "mountPath": path}
    if gpus:
        variables["gpus"] = gpus
    return variables


def _pod_of(template: JsonDict) -> JsonDict:
    pod: JsonDict = template["job_configuration"]["job_manifest"]["spec"]["template"]["spec"]
    return pod


def _add_placeholders(template: JsonDict, pool_name: str) -> None:
    """Add placeholders to a Kubernetes pool's Job, which vanish where they get no value. What it sets itself stays."""
    job = template["job_configuration"]["job_manifest"]["spec"]
    if job.setdefault("backoffLimit", 0) not in (0, "{{ backoff_limit }}"):
        raise InputError(
            f"the Jobs of the work pool {pool_name!r} retry by themselves, and lmkiln's automations would restart "
            "the same flow run too: set backoffLimit to 0 in its template"
        )
    pod = _pod_of(template)
    container = pod["containers"][0]

    def placeholder(variable: str, json_type: str) -> str:
        template["variables"]["properties"].setdefault(variable, {"title": variable, "type": json_type})
        return f"{{{{ {variable} }}}}"

    def append(section: JsonDict, key: str, variable: str) -> None:
        items = section.setdefault(key, [])
        if not isinstance(items, list):
            raise InputError(f"the template of the work pool {pool_name!r} must have `{key}` as a list, or not at all")
        if (item := placeholder(variable, "object")) not in items:
            items.append(item)

    limits = container.setdefault("resources", {}).setdefault("limits", {})
    requests = container["resources"].setdefault("requests", {})
    for section, key, variable, json_type in (
        (requests, "memory", "memory_request", "string"),
        (requests, "ephemeral-storage", "disk_request", "string"),
        (limits, "nvidia.com/gpu", "gpus", "integer"),
        (pod, "terminationGracePeriodSeconds", "grace_seconds", "integer"),
        (pod, "nodeSelector", "node_selector", "object"),
        (pod, "tolerations", "tolerations", "array"),
    ):
        if key not in section:
            section[key] = placeholder(variable, json_type)
    append(container, "envFrom", "lmkiln_secret")
    mounted = {mount["mountPath"] for mount in container.get("volumeMounts", []) if isinstance(mount, dict)}
    for name, (path, _) in _POD_VOLUMES.items():
        if path not in mounted:
            append(pod, "volumes", f"lmkiln_{name}_volume")
            append(container, "volumeMounts", f"lmkiln_{name}_mount")
