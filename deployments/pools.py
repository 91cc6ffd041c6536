"""Work pools: creating them, and what a flow run needs on each type of pool."""

import re
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate, WorkPoolUpdate
from prefect.exceptions import ObjectNotFound

from ..errors import InputError, missing_extra
from ..recipes.fields import JsonDict
from ..recipes.training import ComputeConfig
from ..storage.timing import TIMING
from ..tasks.environment import NO_TELEMETRY

_WORKERS = {
    "process": "prefect.workers.process:ProcessWorker",
    "docker": "prefect_docker.worker:DockerWorker",
    "kubernetes": "prefect_kubernetes.worker:KubernetesWorker",
}
BANNED_IN_NAMES = r"[/%&><]"  # by Prefect, for work pools and deployments

_SCRATCH_DIR = "/scratch"
_ONLY_FOR_TRAINING = {"gpus", "node_selector", "tolerations"}
_FROM_THE_WORKER = (  # the variables that a Docker container takes from its worker's environment
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_ENDPOINT_URL"),
    *("GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT_KEY", "HF_TOKEN"),
    *("MLFLOW_TRACKING_URI", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN"),
    *("LMKILN_MLFLOW_UI_URL", "LMKILN_SCRATCH_GB"),
)
_POD_VOLUMES = {"shm": ("/dev/shm", {"medium": "Memory"}), "scratch": (_SCRATCH_DIR, {})}  # mount point, emptyDir


def require_worker(kind: str) -> None:
    """Refuse a type of pool whose worker is not installed."""
    if not find_spec(re.split("[.:]", _WORKERS[kind])[0]):
        raise missing_extra(f"a {kind} pool", kind)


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
            require_worker(kind_if_new)
            return cls(name, kind_if_new, resolve_name(_WORKERS[kind_if_new]).get_default_base_job_template(), False)
        if work_pool.type not in _WORKERS:
            raise InputError(
                f"the work pool {name!r} is of type {work_pool.type}, and lmkiln's deployments run on process pools, "
                "or with --image on Docker and Kubernetes pools"
            )
        return cls(name, work_pool.type, work_pool.base_job_template, True)

    @property
    def runs_containers(self) -> bool:
        return self.kind != "process"

    def _default(self, variable: str) -> JsonDict:
        default: JsonDict = self.template["variables"]["properties"].get(variable, {}).get("default") or {}
        return default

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

    def job_variables(self, image: str | None, compute: ComputeConfig | None, given: JsonDict) -> JsonDict:
        """Return a deployment's job variables. `compute` is None unless it trains; `given` are the user's own."""
        names = self.variable_names() if compute else self.variable_names() - _ONLY_FOR_TRAINING
        variables = {name: value for name, value in given.items() if name in names}
        env = NO_TELEMETRY | {"PREFECT_FLOWS_HEARTBEAT_FREQUENCY": str(TIMING.flow_heartbeat)}
        if self.runs_containers:
            # Restarts are the automations' alone: neither Prefect's runner nor the Job starts the flow run again.
            env |= {"LMKILN_SCRATCH": _SCRATCH_DIR, "PREFECT_FLOW_RUN_EXECUTE_SIGTERM_BEHAVIOR": "crash"}
            variables |= {"image": image, "command": "python -P -m lmkiln.deployments.container"}
        gpus = compute.devices if compute and compute.device != "cpu" else 0
        if self.kind == "docker":
            env |= {name: f"{{{{ ${name} }}}}" for name in _FROM_THE_WORKER}
            options = _docker_options(variables.pop("gpus", gpus)) | self._default("container_create_kwargs")
            variables["container_create_kwargs"] = options | variables.get("container_create_kwargs", {})
            variables.setdefault("auto_remove", True)
        elif self.kind == "kubernetes":
            variables = _pod_variables(variables.pop("gpus", gpus), variables.pop("secret", None)) | variables
        return variables | {"env": env | variables.get("env", {})}


def _docker_options(gpus: int | str) -> JsonDict:
    options: JsonDict = {"shm_size": "8g", "init": True}
    if gpus:
        count = -1 if gpus == "auto" else gpus
        options["device_requests"] = [{"Driver": "nvidia", "Count": count, "Capabilities": [["gpu"]]}]
    return options


def _pod_variables(gpus: int | str, secret: str | None) -> JsonDict:
    """Return the values of the placeholders that `_add_placeholders` makes, and lmkiln's settings for a Job."""
    variables: JsonDict = {"grace_seconds": TIMING.container_grace, "finished_job_ttl": 3600, "backoff_limit": 0}
    # Without the usual Secret, a pod may still have credentials from its service account.
    variables["lmkiln_secret"] = {"secretRef": {"name": secret or "lmkiln", "optional": not secret}}
    for name, (path, empty_dir) in _POD_VOLUMES.items():
        variables[f"lmkiln_{name}_volume"] = {"name": f"lmkiln-{name}", "emptyDir": empty_dir}
        variables[f"lmkiln_{name}_mount"] = {"name": f"lmkiln-{name}", "mountPath": path}
    if gpus:
        variables["gpus"] = 1 if gpus == "auto" else gpus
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
    for section, key, variable, json_type in (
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
