"""Each cloud as it behaves: keys that expire, rights that are missing, real folders, and limits on writes."""

import json
import re
import time
from contextlib import ExitStack

import pytest

from lmkiln.errors import InputError, KilnError
from lmkiln.storage.bucket.client import Bucket
from lmkiln.storage.store import Unreachable
from lmkiln.storage.timing import TIMING
from lmkiln.tasks.manage import gc
from support import clouds, journal, s3
from support.buckets import Shared
from support.training import train
from support.web import serving


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    quick = {"bucket_patience": 3, "bucket_fresh": 0, "bucket_poll": 0.1, "bucket_same_key": 0.2}
    for name, seconds in quick.items():
        monkeypatch.setattr(TIMING, name, seconds)


@pytest.fixture
def serve(monkeypatch):
    """A function that starts a mock, and sets the variables that lead to it."""
    with ExitStack() as stack:

        def start(mock, *arguments):
            for name, value in mock.environment(*arguments).items():
                monkeypatch.setenv(name, value)
            return stack.enter_context(serving(mock))

        yield start


@pytest.fixture
def no_keys(cloud, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


@pytest.fixture
def role(cloud, no_keys, serve):
    mock = serve(clouds.Role())
    cloud.proxy.refusal = mock.refusal
    return mock


def test_a_key_is_replaced_before_it_expires(cloud, role, monkeypatch):
    monkeypatch.setattr(TIMING, "credentials_check", 0.2)
    role.seconds_left = 600  # AWS's library renews a key in its last quarter of an hour
    bucket = Bucket(cloud.url)
    bucket.put("a", b"1")
    role.key += 1
    time.sleep(0.4)
    bucket.put("a", b"2")
    assert role.uses == {1: 1, 2: 1}


def test_each_kind_of_request_renews_a_key_that_has_expired(cloud, role, tmp_path):
    bucket = Bucket(cloud.url, patience=0)
    (tmp_path / "up").write_bytes(bytes(9 * 2**20))  # in two parts
    with (tmp_path / "up").open("rb") as file:
        requests = [
            (lambda: bucket.put("a", b"123"), None),
            (lambda: bool(bucket.put_if("b", b"", None)), True),
            (lambda: bucket.size("a"), 3),
            (lambda: bucket.get_ranges("a", [range(1, 3)]), [b"23"]),
            (lambda: bucket.upload("c", file, attributes={"sha256": "x"}), None),
            (lambda: bucket.uploaded_hash("c"), "x"),
            (lambda: bucket.delete("a"), None),
            (lambda: list(bucket.list("")), ["c"]),
        ]
        for request, expected in requests:
            assert request() == expected
            role.rotate()
    assert list(role.uses) == list(range(1, len(requests) + 1))


def test_a_role_that_gives_no_new_key_for_a_while_is_waited_for(cloud, role):
    bucket = Bucket(cloud.url, patience=0)
    bucket.put("a", b"1")
    role.expired.add(1)
    with pytest.raises(Unreachable, match=r"have expired \(ExpiredToken\), and their source has no newer ones"):
        bucket.get("a")
    role.is_down = True
    with pytest.raises(Unreachable, match="credentials for S3 could not be renewed"):
        bucket.get("a")
    role.is_down = False
    role.rotate()
    assert bucket.get("a").data == b"1"


def test_a_role_that_fails_while_its_key_is_being_renewed_is_waited_for(cloud, role, monkeypatch):
    monkeypatch.setattr(TIMING, "credentials_check", 0)
    role.seconds_left = 60
    bucket = Bucket(cloud.url, patience=0)
    bucket.put("a", b"1")
    role.is_down = True
    time.sleep(0.2)
    with pytest.raises(Unreachable, match="could not be renewed"):
        bucket.get("a")
    role.is_down = False
    assert bucket.get("a").data == b"1"


def test_a_file_of_keys_is_read_again_when_its_key_is_withdrawn(cloud, no_keys, tmp_path):
    def write_key(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = x\n")

    write_key("first")
    bucket = Bucket(cloud.url, patience=0)
    bucket.put("a", b"1")
    cloud.proxy.refusal = lambda head: (403, "InvalidAccessKeyId") if "Credential=first" in head else None
    with pytest.raises(Unreachable, match="no longer taken"):
        bucket.get("a")
    write_key("second")
    assert bucket.get("a").data == b"1"


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ((400, "ExpiredToken"), "those in environment variables cannot be renewed"),
        ((403, "AccessDenied"), r"lack the right to write a \(AccessDenied\)"),
        ((403, "RetentionPolicyNotMet"), r"refuses to write a \(HTTP 403 RetentionPolicyNotMet\)"),
        ((403, "RequestTimeTooSkewed"), "set the clock"),
        ((400, "KMS.DisabledException"), r"refuses to write a \(HTTP 400 KMS.DisabledException\)"),
    ],
)
def test_a_refusal_that_will_not_pass_is_named_at_once(cloud, refusal, said):
    bucket = Bucket(cloud.url)
    bucket.put("a", b"1")
    cloud.proxy.refusal = lambda head: refusal
    with pytest.raises(KilnError, match=said) as raised:
        bucket.put("a", b"2")
    assert not isinstance(raised.value, Unreachable)
    assert cloud.proxy.faults.total() <= 2


@pytest.mark.slow
def test_credentials_that_may_not_delete_are_refused_before_any_work(cloud, monkeypatch):
    name = f"keeps-{cloud.prefix.partition('/')[0]}"
    cloud.client.create_bucket(Bucket=name)
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:DeleteObject", "Resource": f"arn:aws:s3:::{name}"}
    cloud.client.put_bucket_policy(Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [denial]}))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.USER_KEY_ID)
    with pytest.raises(InputError, match=r"lack the right to delete .* \(AccessDenied\)"):
        Shared(cloud.folder, f"s3://{name}/ws").machine().store.check_writable()


def test_credentials_that_can_only_read_see_a_live_holder(cloud):
    cloud.put("flows/tiny/holder.json", json.dumps({"host": "elsewhere", "pid": 7, "token": "x", "beat": 0}))
    cloud.proxy.refusal = lambda head: None if head.startswith("GET") else (403, "AccessDenied")
    assert cloud.machine().flow_lease("tiny").holder()["host"] == "elsewhere"


def test_a_deletion_that_fails_inside_an_answer_of_success_is_understood(cloud):
    bucket = Bucket(cloud.url)
    bucket.put("a", b"1")
    cloud.proxy.refusal = lambda head: (200, "NoSuchKey")  # as Garage answers
    bucket.delete("b")
    cloud.proxy.refusal = lambda head: (200, "AccessDenied")  # as AWS does
    with pytest.raises(InputError, match=r"lack the right to delete a \(AccessDenied\)"):
        bucket.delete("a")


def test_a_server_that_takes_one_write_a_second_to_a_key_has_to_say_so_only_once(cloud, monkeypatch):
    monkeypatch.setattr(TIMING, "bucket_same_key", 0.8)  # longer than obstore's own retries
    written_at = {}

    def limit(head):
        if write := re.match(r"PUT (\S+)", head):
            if time.monotonic() - written_at.get(write[1], 0) < TIMING.bucket_same_key:
                return 429, "TooManyRequests"
            written_at[write[1]] = time.monotonic()
        return None

    bucket = Bucket(cloud.url, patience=0)
    bucket.put("warm", b"")
    cloud.proxy.refusal = limit
    version = None
    for number in range(4):
        version = bucket.put_if("a", b"%d" % number, version)
    assert cloud.get("a") == b"3"
    assert 1 <= cloud.proxy.faults["TooManyRequests"] <= 3  # obstore tries twice more by itself


def train_on_two_machines(shared, between=lambda: None):
    """Return the run as a third machine sees it."""
    run = shared.new_run(checkpoint={"keep": 1}, eval={"every": 999})
    with run.lease.hold():
        train(run, stop_at=7)
    between()
    other = shared.machine().run("tiny")
    with other.lease.hold():
        assert train(other).heartbeat.record.resumed_from == 7
    seen = shared.machine().run("tiny")
    assert (seen.checkpoints.steps(), list(journal(seen, "train/loss"))) == ([20], list(range(20, 0, -1)))
    return seen


def test_a_run_on_google_with_federated_credentials_keeps_to_the_limit_on_writes(serve, tmp_path):
    google = serve(clouds.Google(TIMING.bucket_same_key), tmp_path)
    train_on_two_machines(Shared(tmp_path, "gs://kiln/ws"), google.rotate)
    assert google.refused.keys() == {401}


def test_a_federated_token_that_google_refuses_is_named_and_not_shown(serve, tmp_path):
    google = serve(clouds.Google(0), tmp_path)
    google.identity_file.write_text("hush")
    with pytest.raises(InputError, match=r"no credentials for Google Cloud Storage .*the token has expired") as raised:
        Shared(tmp_path, "gs://kiln/ws").machine().runs()
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize("deletes_folders", [True, False])
def test_a_run_on_azure_with_real_folders_is_pruned_and_deleted(serve, tmp_path, deletes_folders):
    azure = serve(clouds.Azure(deletes_folders=deletes_folders))
    shared = Shared(tmp_path, "az://kiln/ws")
    run = train_on_two_machines(shared)
    assert {key.split("/")[4] for key in azure.objects if "/checkpoints/" in key} == {"step-00000020"}
    with run.lease.hold():
        run.delete()
    gc.collect(shared.machine(), delete=True)
    assert not [key for key in azure.objects if key.startswith("ws/runs/")]
    assert any(folder.startswith("ws/runs/") for folder in azure.folders) != deletes_folders
    workspace = shared.machine()
    assert (workspace.runs(), workspace.store.exists("runs/tiny")) == ([], False)
    assert not gc.collect(workspace, delete=False).items


def test_credentials_that_may_not_delete_on_azure_are_named(serve, tmp_path):
    serve(clouds.Azure(deletes_folders=True)).may_delete = False
    with pytest.raises(InputError, match="lack the right to delete"):
        Shared(tmp_path, "az://kiln/ws").machine().store.check_writable()
