"""Mocks on loopback of what has no server that could run here: an AWS role, Google's storage, and Azure's."""

import base64
import itertools
import json
import re
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        address = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, unquote(address.path), dict(parse_qsl(address.query)), self.headers, sent)
        with self.server.lock:
            status, body, headers = (503, "", {}) if self.server.is_down else self.server.answer(request)
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class _Mock(ThreadingHTTPServer):
    """A server whose `answer` takes a Request, and returns the status, the body and the headers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.is_down = False


def _error(status, code):
    return status, f"<Error><Code>{code}</Code></Error>", {}


def _iso(moment):
    return datetime.fromtimestamp(moment, UTC).isoformat()


class Role(_Mock):
    """Gives out keys as the agent of an ECS task or an EKS pod does. Each lasts an hour, or until `rotate`."""

    def __init__(self):
        super().__init__()
        self.key = 1
        self.seconds_left = 3600
        self.expired = set()
        self.uses = Counter()  # the requests that S3 has taken, by key

    def environment(self):
        return {"AWS_CONTAINER_CREDENTIALS_FULL_URI": self.url}

    def rotate(self):
        self.key += 1
        self.expired.add(self.key - 1)

    def answer(self, request):
        keys = {"AccessKeyId": f"role-key-{self.key}", "SecretAccessKey": "role-secret", "Token": "role-token"}
        body = json.dumps(keys | {"Expiration": _iso(time.time() + self.seconds_left)})
        return 200, body, {}

    def refusal(self, head):
        """S3's check of a key, for `Proxy.refusal`."""
        key = int(re.search(r"Credential=role-key-(\d+)/", head)[1])
        if key in self.expired:
            return 400, "ExpiredToken"
        self.uses[key] += 1
        return None


class _Object(NamedTuple):
    data: bytes
    generation: int
    modified: float
    metadata: dict

    @property
    def e_tag(self):
        return f"tag{self.generation}"


class _Storage(_Mock):
    """One bucket, `kiln`, whose objects are small enough to be written by one request each."""

    def __init__(self):
        super().__init__()
        self.objects = {}
        self._generations = itertools.count(1)

    def _store(self, key, request):
        metadata = {name: value for name, value in request.headers.items() if "-meta-" in name}
        self.objects[key] = _Object(request.body, next(self._generations), time.time(), metadata)
        return 200, "", self._headers(self.objects[key])

    def _headers(self, stored):
        modified = formatdate(stored.modified, usegmt=True)
        return {"ETag": f'"{stored.e_tag}"', "Last-Modified": modified, "x-goog-generation": stored.generation}

    def _content(self, key, request):
        stored = self.objects[key]
        headers = self._headers(stored) | stored.metadata
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            part = stored.data[int(span[1]) : int(span[2]) + 1]
            return 206, part, headers | {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(stored.data)}"}
        return 200, stored.data, headers

    def _listing(self, query, folders=()):
        """Return the objects and the folders that a listing shows."""
        prefix = query.get("prefix", "")
        found = {key: stored for key, stored in sorted(self.objects.items()) if key.startswith(prefix)}
        if "delimiter" not in query:
            return found, []
        below = (key[len(prefix) :] for key in (*found, *(f"{own}/" for own in folders if own.startswith(prefix))))
        inner = sorted({f"{prefix}{name.partition('/')[0]}/" for name in below if "/" in name})
        return {key: stored for key, stored in found.items() if "/" not in key[len(prefix) :]}, inner


class Google(_Storage):
    """Cloud Storage's XML API with its limit on changes to one object, and the exchange of a federated token."""

    def __init__(self, seconds_between_writes):
        super().__init__()
        self.seconds_between_writes = seconds_between_writes
        self.identity = "identity-1"  # the outside provider's token, which is all that the exchange takes
        self.refused = Counter()
        self._changed_at = {}

    def environment(self, folder):
        """Write the credentials of workload identity federation, as `gcloud` makes them, and name them."""
        self.identity_file = folder / "identity"
        self.identity_file.write_text(self.identity)
        settings = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/pool/providers/own",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{self.url}/v1/token",
            "credential_source": {"file": str(self.identity_file)},
        }
        (folder / "federated.json").write_text(json.dumps(settings))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "federated.json"), "GOOGLE_BASE_URL": self.url}

    def rotate(self):
        """Replace the identity, and end the access tokens that were given for the one before."""
        with self.lock:
            self.identity += "1"
            self.identity_file.write_text(self.identity)

    def _exchange(self, request):
        if dict(parse_qsl(request.body.decode()))["subject_token"] != self.identity:
            return 400, json.dumps({"error": "invalid_grant", "error_description": "the token has expired"}), {}
        return 200, json.dumps({"access_token": f"access-{self.identity}", "expires_in": 3600}), {}

    def _list(self, query):
        found, folders = self._listing(query)
        entries = [
            f"<Contents><Key>{key}</Key><Size>{len(own.data)}</Size><ETag>&quot;{own.e_tag}&quot;</ETag>"
            f"<LastModified>{_iso(own.modified)}</LastModified></Contents>"
            for key, own in found.items()
        ]
        entries += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in folders]
        return 200, f"<ListBucketResult>{''.join(entries)}</ListBucketResult>", {}

    def answer(self, request):
        if request.path == "/v1/token":
            return self._exchange(request)
        if request.headers["Authorization"] != f"Bearer access-{self.identity}":
            self.refused[401] += 1
            return _error(401, "AuthenticationRequired")
        if "list-type" in request.query:
            return self._list(request.query)
        key = request.path.removeprefix("/kiln/")
        stored = self.objects.get(key)
        if stored is None and request.method != "PUT":
            return _error(404, "NoSuchKey")
        if request.method in ("GET", "HEAD"):
            return self._content(key, request)
        if request.headers["x-goog-if-generation-match"] not in (None, str(stored.generation if stored else 0)):
            return _error(412, "PreconditionFailed")
        if time.monotonic() - self._changed_at.get(key, 0) < self.seconds_between_writes:
            self.refused[429] += 1
            return _error(429, "SlowDown")
        self._changed_at[key] = time.monotonic()
        if request.method == "PUT":
            return self._store(key, request)
        del self.objects[key]
        return 204, "", {}


class Azure(_Storage):
    """Blob storage with a hierarchical namespace: a write makes real folders, which outlast their files.

    Accounts have been seen both to delete an empty folder as a blob, and to refuse that: see `deletes_folders`.
    """

    def __init__(self, *, deletes_folders):
        super().__init__()
        self.deletes_folders = deletes_folders
        self.may_delete = True
        self.folders = set()

    def environment(self):
        account = {"ACCOUNT_NAME": "mock", "ACCOUNT_KEY": base64.b64encode(b"key").decode(), "ENDPOINT": self.url}
        return {f"AZURE_STORAGE_{name}": value for name, value in account.items()}

    def _list(self, query):
        found, inner = self._listing(query, self.folders)
        blobs = {key: (own, "file") for key, own in found.items()}
        if "delimiter" not in query:
            listed = (folder for folder in self.folders if folder.startswith(query.get("prefix", "")))
            blobs |= dict.fromkeys(listed, (_Object(b"", 0, 0, {}), "directory"))
        entries = [
            f"<Blob><Name>{key}</Name><Properties><Last-Modified>{formatdate(own.modified, usegmt=True)}"
            f"</Last-Modified><Etag>{own.e_tag}</Etag><ResourceType>{kind}</ResourceType>"
            f"<Content-Length>{len(own.data)}</Content-Length><Content-Type /></Properties></Blob>"
            for key, (own, kind) in blobs.items()
        ]
        entries += [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in inner]
        return 200, f"<EnumerationResults><Blobs>{''.join(entries)}</Blobs></EnumerationResults>", {}

    def _delete(self, key):
        """Return the status line of one deletion in a batch."""
        if not self.may_delete:
            return "403 This request is not authorized to perform this operation using this permission."
        if key not in self.folders:
            return "202 Accepted" if self.objects.pop(key, None) else "404 The specified blob does not exist."
        if not self.deletes_folders:
            return "400 The requested operation is not supported on a directory."
        if any(other.startswith(f"{key}/") for other in (*self.objects, *self.folders)):
            return "409 This operation is not permitted on a non-empty directory."
        self.folders.remove(key)
        return "202 Accepted"

    def answer(self, request):
        if request.query.get("comp") == "list":
            return self._list(request.query)
        if request.query.get("comp") == "batch":
            keys = re.findall(r"DELETE /?kiln/(\S+)", request.body.decode())
            parts = (
                f"--b\r\nContent-ID: {number}\r\n\r\nHTTP/1.1 {self._delete(unquote(key))}\r\n\r\n"
                for number, key in enumerate(keys)
            )
            return 202, f"{''.join(parts)}--b--\r\n", {"Content-Type": "multipart/mixed; boundary=b"}
        key = request.path.removeprefix("/kiln/")
        stored = self.objects.get(key)
        if request.method != "PUT":
            if key in self.folders:
                return 200, "", self._headers(_Object(b"", 0, 0, {})) | {"x-ms-meta-hdi_isfolder": "true"}
            return self._content(key, request) if stored else _error(404, "BlobNotFound")
        if stored and request.headers["If-None-Match"]:
            return _error(409, "BlobAlreadyExists")
        if request.headers["If-Match"] not in (None, stored and f'"{stored.e_tag}"'):
            return _error(412, "ConditionNotMet")
        self.folders |= {key[: slash.start()] for slash in re.finditer("/", key)}
        return self._store(key, request)
