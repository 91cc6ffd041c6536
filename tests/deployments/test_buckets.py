"""Deployments whose workers share nothing but a bucket: on process, Kubernetes and Docker pools."""

import asyncio
import json
import re
import shlex
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml

from lmkiln.deployments import credentials
from lmkiln.tasks.runs import status
from support import ROOT, alive, command, command_json, s3, sabotage, wait_for, write_recipe
from support.faults import ENDLESS
from support.kubernetes import cluster
from support.stack import BIN, SLOW_STEPS, kill_tree, quick_timing, texts_in_bucket

pytestmark = pytest.mark.slow


def is_training(run, number):
    return any(rank.layout and rank.step > rank.resumed_from for rank in run.attempt(number).ranks())


SLOW_SAVES = """
import time
from lmkiln.modeling.train.heartbeat import Heartbeat
mark_unless_stopped = Heartbeat.mark_progress
def mark_progress(self):
    mark_unless_stopped(self)
    if self.stop_reason and not hasattr(self, "has_lingered"):
        self.has_lingered = True
        time.sleep(8)
Heartbeat.mark_progress = mark_progress
"""


def test_a_stopped_worker_takes_no_more_and_stays_until_its_rank_has_uploaded(tmp_path, cloud, stack, worker):
    name = "leaving"
    write_recipe(tmp_path, texts_in_bucket(cloud, "a.jsonl", 120), name=name, **ENDLESS)
    deployed = command_json(tmp_path, "deploy", "--pool", name, env=cloud.env())["deployments"]
    flow_run = stack.trigger(deployed["pipeline"])
    env = cloud.env() | sabotage(tmp_path / "site", SLOW_STEPS + SLOW_SAVES)
    process = worker(name, "--limit", "2", env=env)
    run = cloud.machine().run(name)
    wait_for(lambda: is_training(run, 1), 300, every=1)
    family = psutil.Process(process.pid).children(recursive=True)

    process.terminate()
    time.sleep(2)
    later = stack.trigger(deployed["prepare"])
    exit_status = process.wait(120)
    assert not [member.cmdline() for member in family if alive(member.pid)]
    run = cloud.machine().run(name)
    assert (run.attempt(1).read().ended, run.saved_step()) == ("preempted", run.attempt(1).ranks()[0].step)
    assert (exit_status, run.lease.holder(), stack.states(later)[-1] in ("Scheduled", "Late")) == (0, None, True)
    assert "Crashed" in stack.states(flow_run)  # from which the automations bring it back


def test_a_pod_that_is_evicted_uploads_its_last_step_and_another_goes_on(tmp_path, cloud, stack, worker):
    example = (ROOT / "deployments/kubernetes.yaml").read_text()
    (line,) = re.findall(r"lmkiln (deploy .*)", re.sub(r"\\\n#", "", example))
    arguments = shlex.split(line.replace("s3://BUCKET/workspace", cloud.url).replace("IMAGE", "example/lmkiln:1"))
    sections = {"train": {"steps": 300}, "eval": {"every": 999}, "checkpoint": {"every": 999}}
    write_recipe(tmp_path, name="spot", **sections)
    assert "cannot see" in command(tmp_path, *arguments, status=2).stderr
    write_recipe(tmp_path, texts_in_bucket(cloud, "a.jsonl", 120), name="spot", **sections, compute={"device": "auto"})
    (tmp_path / "cluster").mkdir()
    pods = []

    def run_pod(job, **more):
        """The node's part, with nothing of this machine's environment."""
        variables = kubernetes.environment_of(job) | {"LMKILN_SCRATCH": cloud.env()["LMKILN_SCRATCH"], **more}
        variables |= quick_timing() | {"PATH": str(BIN), "HOME": str(tmp_path / f"home-{len(pods)}")}
        with (tmp_path / f"pod-{len(pods)}.log").open("wb") as log:
            args = job["spec"]["template"]["spec"]["containers"][0]["args"]
            pods.append(subprocess.Popen(args, env=variables, cwd=tmp_path / "cluster", stdout=log, stderr=log))
        return pods[-1]

    with cluster(tmp_path / "cluster") as kubernetes:
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "lmkiln", "namespace": "lmkiln"}}
        secret["stringData"] = s3.environment(cloud.proxy.url) | {"MLFLOW_TRACKING_URI": stack.mlflow.url}
        for item in (*yaml.safe_load_all(example), secret):
            kubernetes.create(item)
        worker(
            "spot",
            env={"KUBECONFIG": str(kubernetes.config), "PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES": "lmkiln"},
        )
        wait_for(lambda: "no work pool 'spot' yet" in (tmp_path / "worker-0.log").read_text())
        flow_run = command_json(tmp_path, *arguments)["flow_run"]
        (job,) = wait_for(lambda: kubernetes.jobs("lmkiln"), 120, every=1)
        pod = job["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert (job["spec"]["backoffLimit"], pod["restartPolicy"], pod["terminationGracePeriodSeconds"]) == (
            0,
            "Never",
            300,
        )
        assert (container["image"], container["resources"]["limits"]) == ("example/lmkiln:1", {"nvidia.com/gpu": "1"})
        assert container["resources"]["requests"] == {"memory": "5G", "ephemeral-storage": "4G"}
        assert kubernetes.environment_of(job)["LMKILN_SCRATCH_GB"] == "2"
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/scratch"]
        assert (pod["nodeSelector"], pod["tolerations"][0]["key"]) == (
            {"karpenter.sh/capacity-type": "spot"},
            "nvidia.com/gpu",
        )
        assert s3.SECRET not in json.dumps(job)

        run = cloud.machine().run("spot")
        try:
            first = run_pod(job, **sabotage(tmp_path / "site", SLOW_STEPS))
            wait_for(lambda: is_training(run, 1) or first.poll() is not None, 200, every=1)
            first.terminate()
            first.wait(120)
            run = cloud.machine().run("spot")
            assert (run.attempt(1).read().ended, run.saved_step()) == ("preempted", run.attempt(1).ranks()[0].step)
            (second_job,) = wait_for(lambda: kubernetes.jobs("lmkiln")[1:], 200, every=1)
            assert run_pod(second_job).wait(300) == 0
        finally:
            for process in pods:
                if process.poll() is None:
                    kill_tree(process.pid)
        assert (stack.state(flow_run), len(kubernetes.jobs("lmkiln"))) == ("Completed", 2)
    result = status.describe(cloud.machine().run("spot"))
    assert ([own.steps_lost for own in result.attempts], result.model_version) == ([0, 0], 1)


def test_a_docker_pool_gets_gpus_and_takes_the_credentials_from_its_worker(tmp_path, cloud, stack, monkeypatch):
    """No Docker daemon runs here. Prefect's worker makes the container's settings, and docker-py checks them."""
    from docker.models.containers import _create_container_args
    from prefect_docker.worker import DockerWorker

    write_recipe(tmp_path, name="boxed", compute={"device": "cuda", "devices": 2})
    options = ["--pool", "boxes", "--pool-type", "docker", "--image", "lmkiln", "--data-pool", "beside"]
    result = command_json(tmp_path, "deploy", *options, env=cloud.env())
    assert [own["pool_type"] for own in result["deployments"].values()] == ["process", "docker", "process", "process"]
    assert result["warnings"] == [
        f"the recipe reads local files: each worker of the pool 'beside' must see {tmp_path}/prose.jsonl"
    ]
    deployment = stack.api(f"deployments/{result['deployments']['train']['id']}", method="GET")
    template = stack.api("work_pools/boxes", method="GET")["base_job_template"]
    assert s3.SECRET not in json.dumps([deployment, template])

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the worker's")
    (tmp_path / "google.json").write_text('{"type": {"of": "key"}}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "Azure's")
    for name, value in credentials.files_as_variables().items():  # as `lmkiln worker` does
        monkeypatch.setenv(name, value)
    making = DockerWorker.job_configuration.from_template_and_values(
        template, deployment["job_variables"], client=object()
    )
    job = asyncio.run(making)
    assert (job.env["AWS_SECRET_ACCESS_KEY"], job.env["AWS_SESSION_TOKEN"]) == ("the worker's", "")
    (tmp_path / "inside").mkdir()
    inside = credentials.with_files_restored(job.env, tmp_path / "inside")
    assert Path(inside["GOOGLE_APPLICATION_CREDENTIALS"]).read_text() == '{"type": {"of": "key"}}'
    assert (inside["AZURE_CLIENT_SECRET"], "AWS_CONFIG_FILE" in inside) == ("Azure's", False)
    assert job.image_pull_policy == "IfPossible"
    host = _create_container_args({"image": job.image, "version": "1.44", **job.container_create_kwargs})["host_config"]
    assert (host["DeviceRequests"][0]["Count"], host["ShmSize"]) == (2, 8 * 2**30)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--image", "a:1", "--workspace", "here"], "--image needs a workspace in a bucket"),
        (["--image", "{{ $HOME }}"], "is not an image's name"),
        (["--image", "a:1", "--job-variable", "namepsace=a"], "namepsace is not one of"),
        (["--image", "a:1", "--job-variable", "gpus=many"], "gpus is a number"),
        (["--image", "a:1", "--job-variable", "env={LMKILN_SCRATCH_GB: 5GB}"], "a number of gigabytes"),
        (["--job-variable", "env=1"], "with a YAML value"),
    ],
)
def test_wrong_options_are_one_message_and_change_nothing(tmp_path, cloud, stack, options, said):
    write_recipe(tmp_path, [{"name": "s", "files": "s3://kiln/texts/"}], name="wrong")
    assert said in command(tmp_path, "deploy", "--pool", "wrong", *options, env=cloud.env(), status=2).stderr
    assert not stack.api("work_pools/filter", {"work_pools": {"name": {"any_": ["wrong"]}}})
    assert not cloud.objects("recipes")
