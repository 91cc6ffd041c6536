"""Deployments whose workers share nothing but a bucket: on process, Kubernetes and Docker pools."""

import asyncio
import json
import re
import shlex
import shutil
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from lmkiln.tasks.runs import status
from support import ROOT, command, command_json, prose, s3, sabotage, wait_for, write_jsonl, write_recipe
from support.kubernetes import cluster
from support.manual import commands
from support.stack import BIN, endings, kill_tree, quick_timing
from support.web import serving

pytestmark = pytest.mark.slow

SLOW_STEPS = """
import time
from lmkiln.modeling.train.heartbeat import Heartbeat
mark = Heartbeat.mark_progress
Heartbeat.mark_progress = lambda self: mark(self) or time.sleep(0.1)
"""


@pytest.fixture
def notices(stack):
    """The messages that the notification block `webhook` has sent to a listener on loopback."""
    received = []

    class Listener(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Listener)) as server:
        kind = stack.api("block_types/slug/custom-webhook", method="GET")["id"]
        (schema, *_) = stack.api("block_schemas/filter", {"block_schemas": {"block_type_id": {"any_": [kind]}}})
        data = {"name": "webhook", "url": f"http://127.0.0.1:{server.server_port}/", "allow_private_urls": True}
        data["json_data"] = {"subject": "{{subject}}", "body": "{{body}}"}
        block = {"name": "webhook", "block_type_id": kind, "block_schema_id": schema["id"], "data": data}
        block_id = stack.api("block_documents/", block)["id"]
        yield received
        stack.api(f"block_documents/{block_id}", method="DELETE")


def texts_in_bucket(cloud, name, count, seed=0):
    path = write_jsonl(cloud.folder / "texts" / name, prose(count, seed))
    s3.copy_folder(path.parent, cloud.server, f"{cloud.prefix}-texts")
    return [{"name": "s", "files": f"{cloud.url}-texts/"}]


def is_training(run, number):
    return any(rank.layout and rank.step > rank.resumed_from for rank in run.attempt(number).ranks())


def test_a_scheduled_refresh_loses_its_training_worker_comes_back_and_tells_of_it(
    tmp_path, cloud, stack, worker, notices
):
    """The manual's third walk, with a schedule that is due at once."""
    deploy, preparer, trainer, show_status = commands("bash")
    project = tmp_path / "project"
    sources = [own | {"filters": "mine:rule"} for own in texts_in_bucket(cloud, "a.jsonl", 120)]
    write_recipe(project, sources, name="far", train={"steps": 150}, eval={"every": 999})
    (project / "mine.py").write_text(
        "from words import BAD\ndef rule(text):\n    return 'bad' if BAD in text else None\n"
    )
    (project / "words.py").write_text("BAD = 'Nobody sold'\n")
    refusal = command(project, *deploy, "--notify", "x", env=cloud.env(), status=2).stderr
    assert "Prefect has custom-webhook/webhook" in refusal
    deployed = command_json(project, *deploy, env=cloud.env())["deployments"]
    shutil.rmtree(project)

    def machine(**more):
        return {"LMKILN_SCRATCH": cloud.env()["LMKILN_SCRATCH"], **more}

    worker(*preparer[2:], env=machine())
    first = worker(*trainer[2:], env=machine(**sabotage(tmp_path / "site", SLOW_STEPS)))
    stack.make_schedule_due(deployed["refresh"])
    run = cloud.machine().run("far")
    wait_for(run.saved_step, 300, every=1)
    kill_tree(first.pid)
    worker(*trainer[2:], env=machine())
    wait_for(lambda: run.attempt(2).read().ended, 300, every=1)
    assert endings(run) == ["killed", "finished"]
    assert run.dataset().sources["s"].dropped["bad"]

    (notice,) = wait_for(lambda: notices, 120)
    (refresh,) = [own for own in stack.runs(deployed["refresh"]) if own["start_time"]][:1]
    assert (refresh["auto_scheduled"], notice["subject"]) == (True, "lmkiln: far was promoted")
    assert notice["body"] == f"first: there was no model yet\n{stack.prefect.url}/v2/runs/flow-run/{refresh['id']}"
    (training,) = stack.runs(deployed["train"])
    assert "Crashed" not in stack.states(training["id"])  # so it was the quicker automation
    assert "finished" in command(tmp_path, *show_status, env=cloud.env()).stdout

    garbage = write_jsonl(tmp_path / "garbage/z.jsonl", [f"QXZ#{number}%&" * 40 for number in range(300)])
    s3.copy_folder(garbage.parent, cloud.server, f"{cloud.prefix}-texts")
    forgetful = {"parameters": {"overrides": ["refresh={replay: 0, tolerance: 0, screen: false}"]}}
    stack.api(f"deployments/{deployed['refresh']['id']}/create_flow_run", forgetful)
    wait_for(lambda: len(notices) == 2, 240)
    assert (notices[1]["subject"], "a gain of -" in notices[1]["body"]) == ("lmkiln: far-2 was declined", True)

    stack.api(f"deployments/{deployed['prepare']['id']}/create_flow_run", {"parameters": {"overrides": ["seed=x"]}})
    wait_for(lambda: len(notices) == 3, 120)
    assert (notices[2]["subject"].endswith(" failed"), "seed" in notices[2]["body"]) == (True, True)
    assert not any(
        s3.SECRET in json.dumps(stack.api(f"{kind}/filter", {})) for kind in ("deployments", "flow_runs", "logs")
    )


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
    options = ["--pool", "boxes", "--pool-type", "docker", "--image", "lmkiln:1", "--data-pool", "beside"]
    result = command_json(tmp_path, "deploy", *options, env=cloud.env())
    assert [own["pool_type"] for own in result["deployments"].values()] == ["process", "docker", "process", "process"]
    assert result["warnings"] == [
        f"the recipe reads local files: each worker of the pool 'beside' must see {tmp_path}/prose.jsonl"
    ]
    deployment = stack.api(f"deployments/{result['deployments']['train']['id']}", method="GET")
    template = stack.api("work_pools/boxes", method="GET")["base_job_template"]
    assert s3.SECRET not in json.dumps([deployment, template])

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the worker's")
    making = DockerWorker.job_configuration.from_template_and_values(
        template, deployment["job_variables"], client=object()
    )
    job = asyncio.run(making)
    assert (job.env["AWS_SECRET_ACCESS_KEY"], job.env["AWS_SESSION_TOKEN"]) == ("the worker's", "")
    host = _create_container_args({"image": job.image, "version": "1.44", **job.container_create_kwargs})["host_config"]
    assert (host["DeviceRequests"][0]["Count"], host["ShmSize"]) == (2, 8 * 2**30)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--image", "a:1", "--workspace", "here"], "--image needs a workspace in a bucket"),
        (["--image", "{{ $HOME }}"], "is not an image's name"),
        (["--image", "a:1", "--job-variable", "namepsace=a"], "namepsace is not one of"),
        (["--job-variable", "env=1"], "with a YAML value"),
    ],
)
def test_wrong_options_are_one_message_and_change_nothing(tmp_path, cloud, stack, options, said):
    write_recipe(tmp_path, [{"name": "s", "files": "s3://kiln/texts/"}], name="wrong")
    assert said in command(tmp_path, "deploy", "--pool", "wrong", *options, env=cloud.env(), status=2).stderr
    assert not stack.api("work_pools/filter", {"work_pools": {"name": {"any_": ["wrong"]}}})
    assert not cloud.objects("recipes")
