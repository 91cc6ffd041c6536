"""A loopback server for files, which can misbehave, and which speaks the Hugging Face Hub's protocol for datasets."""

import hashlib
import json
import math
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit


class Site(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.repos = {}  # name -> list of commits, each a dict of files
        self.gated = set()
        self.sizes = {}  # file name -> the size that a repository's listing claims for it
        self.aliases = {}  # a real commit's id -> that of the commit here which stands for it
        self.faults = {}  # file name -> what its next GETs meet: a status, a 429's headers, or a function
        # The faults "cut" and "silent" end the answer half way: by hanging up, and by sending no more.
        self.requests = []
        self.queries = []
        self.headers = {}  # which replace those of a file's answer; None leaves one out
        self.sends_ranges = True
        self.pause = 0  # after each kilobyte
        self.sent = 0  # bytes
        self.page = 1000  # entries in a page of the Hub's tree, and the most `siblings` that it lists
        self.api_calls = 0  # how many calls of the Hub's API were answered
        self.api_pause = 0  # from its next call on, the API answers 429 for this many seconds, as at the Hub's limit
        self.api_reopens = 0
        self.refused = 0

    def handle_error(self, *_):
        pass

    def count_api_call(self):
        """Return the seconds until the limit allows this call; 0 if it does now."""
        if self.api_pause:
            self.api_reopens, self.api_pause = time.monotonic() + self.api_pause, 0
        if (wait := self.api_reopens - time.monotonic()) > 0:
            self.refused += 1
            return math.ceil(wait)
        self.api_calls += 1
        return 0

    def fetched(self):
        return [name for method, name in self.requests if method == "GET"]


def commit_id(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), fault=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        body = body[: len(body) // 2] if fault else body
        step = 1000 if self.server.pause else len(body) + 1
        for start in range(0, len(body), step):
            self.server.sent += len(body[start : start + step])
            self.wfile.write(body[start : start + step])
            if self.server.pause:
                time.sleep(self.server.pause)
        if fault == "silent":
            self.rfile.read(1)  # until the client hangs up

    def send_file(self, name, files, headers=()):
        if name not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", **dict(headers)})
        self.server.requests.append((self.command, name))
        waiting = self.server.faults.get(name)
        fault = waiting.pop(0) if waiting and self.command == "GET" else None
        if isinstance(fault, int):
            return self.reply(fault)
        if isinstance(fault, dict):
            return self.reply(429, headers=fault)
        if callable(fault):
            return fault()
        body, status = files[name], 200
        headers = {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Accept-Ranges": "bytes", **dict(headers)}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.server.sends_ranges:
            first, last = int(wanted[1]), min(int(wanted[2] or len(body)), len(body) - 1)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            body, status = body[first : last + 1], 206
        return self.reply(status, body, headers | self.server.headers, fault)

    def do_GET(self):
        address = urlsplit(self.path)
        path = unquote(address.path)
        query = parse_qs(address.query)
        self.server.queries.append(query)
        kind = r"(?:(?:/api)?/datasets|/api/models|(?=/[^/]+/[^/]+/resolve/))"
        asked = re.fullmatch(kind + r"/([^/]+/[^/]+)(?:/([\w-]+))?(?:/([^/]+))?(?:/(.*))?", path)
        if not asked:
            return self.send_file(path[1:], self.server.files)
        name, verb, revision, inner = asked.groups()
        if path.startswith("/api/") and (wait := self.server.count_api_call()):
            return self.reply(429, headers={"RateLimit": f'"api";r=0;t={wait}'})
        if name not in self.server.repos:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        commits = self.server.repos[name]
        files = {None: commits[-1], "main": commits[-1], **{commit_id(c): c for c in commits}}
        files = files.get(self.server.aliases.get(revision, revision))
        if files is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        gated = name in self.server.gated
        commit = revision if revision in self.server.aliases else commit_id(files)
        if verb in (None, "revision"):
            siblings = [{"rfilename": file} for file in files][: self.server.page]
            return self.reply(200, {"id": name, "sha": commit, "gated": gated, "siblings": siblings})
        if gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if verb == "resolve":
            return self.send_file(inner, files, {"X-Repo-Commit": commit})
        entries = {
            file: {
                "type": "file",
                "path": file,
                "size": self.server.sizes.get(file, len(body)),
                "oid": hashlib.sha1(body).hexdigest(),
            }
            for file, body in files.items()
        }
        for folder in {str(parent) for file in files for parent in PurePosixPath(file).parents} - {"."}:
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
        if verb == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, [entries[path] for path in paths if path in entries])
        if inner and inner not in entries:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        deep = "recursive=true" in address.query.lower()
        top = f"{inner}/" if inner else ""
        below = [e for p, e in entries.items() if p.startswith(top) and (deep or "/" not in p.removeprefix(top))]
        start = int(query.get("cursor", [0])[0])
        stop = start + self.server.page
        link = f'<{self.server.url}{address.path}?recursive={deep}&cursor={stop}>; rel="next"'
        return self.reply(200, below[start:stop], {"Link": link if stop < len(below) else None})

    do_HEAD = do_POST = do_GET


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
