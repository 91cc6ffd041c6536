"""A stand-in on loopback for the Hub's side of an upload: repositories, Git LFS and commits."""

import base64
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_thegoodtoken"


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> whether it is `private`, and its `files`
        self.objects = {}  # by hash
        self.cuts = 0  # how many of the next uploads of a large file end half way

    def handle_error(self, *_):
        pass


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_PUT(self):
        size = int(self.headers["Content-Length"])
        if self.server.cuts:
            self.server.cuts -= 1
            self.rfile.read(size // 2)
            return
        self.server.objects[self.path.rpartition("/")[2]] = self.rfile.read(size)
        self.reply({})

    def do_POST(self):
        hub = self.server
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials in Authorization header"}, 401)
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.reply({"name": "me", "errors": [], "warnings": []})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if asked["organization"] != "me":
                return self.reply({"error": "You don't have the rights to create a model here"}, 403)
            private = asked.get("private") or asked.get("visibility") == "private"
            hub.repos.setdefault(name, {"private": private, "files": {}})
            return self.reply({"url": f"{hub.url}/{name}"})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in (each for each in objects if each["oid"] not in hub.objects):
                each["actions"] = {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}
            return self.reply({"transfer": "basic", "objects": objects})
        name, verb = re.match(r"/api/models/([^/]+/[^/]+)/?(\w*)", path).groups()
        if name not in hub.repos:
            return self.reply({}, 404, **{"X-Error-Code": "RepoNotFound"})
        return self.reply(self.about(name, verb, body))

    do_GET = do_POST

    def about(self, name, verb, body):
        repo = self.server.repos[name]
        if verb == "tree":
            return [
                {"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in repo["files"].items()
            ]
        if verb == "preupload":
            modes = {own["path"]: own["path"].endswith((".safetensors", ".gguf")) for own in json.loads(body)["files"]}
            return {
                "files": [
                    {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
                    for path, is_large in modes.items()
                ]
            }
        if verb == "commit":
            for line in map(json.loads, body.splitlines()):
                value = line["value"]
                if line["key"] == "file":
                    repo["files"][value["path"]] = base64.b64decode(value["content"])
                elif line["key"] == "lfsFile":
                    repo["files"][value["path"]] = self.server.objects[value["oid"]]
                elif line["key"] == "deletedFile":
                    del repo["files"][value["path"]]
            return {"commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        return {"id": name, "private": repo["private"], "sha": "0" * 40}
