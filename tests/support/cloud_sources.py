"""A mock on loopback of the reading side of Google's storage, its token exchange, and Azure's blobs.

It has one bucket, `texts`.
"""

import hashlib
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from support import web

TOKEN = "exchanged-token"
_DATE = "Mon, 01 Jan 2024 00:00:00 GMT"


class Clouds(web.Site):
    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = Handler


class Handler(web.Handler):
    def do_POST(self):
        asked = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        if asked["subject_token"] != "workload-identity":
            return self.reply(400, {"error": "invalid_grant"})
        return self.reply(200, {"access_token": TOKEN, "token_type": "Bearer", "expires_in": 3600})

    def do_GET(self):
        address = urlsplit(self.path)
        path, query = unquote(address.path), dict(parse_qsl(address.query))
        if asked := re.fullmatch(r"(?:/download)?/storage/v1/b/([^/]+)(?:/o)?/?(.*)", path):
            return self.as_google(*asked.groups(), query)
        return self.as_azure(*re.fullmatch(r"/account/([^/]+)/?(.*)", path).groups(), query)

    do_HEAD = do_GET

    def listed(self, query):
        """Return the files and the folders that a listing shows."""
        prefix = query.get("prefix", "")
        names = [name for name in sorted(self.server.files) if name.startswith(prefix)]
        deep = [name for name in names if query.get("delimiter") and "/" in name.removeprefix(prefix)]
        return [name for name in names if name not in deep], {name[: name.index("/", len(prefix)) + 1] for name in deep}

    def as_google(self, bucket, name, query):
        def about(name):
            body = self.server.files[name]
            etag = hashlib.sha1(body).hexdigest()
            return {"kind": "storage#object", "bucket": bucket, "name": name, "size": str(len(body)), "etag": etag}

        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(403, {"error": {"code": 403, "message": "The caller may not read it"}})
        if bucket != "texts" or (name and name not in self.server.files):
            return self.reply(404, {"error": {"code": 404, "message": "Not Found"}})
        if query.get("alt") == "media":
            return self.send_file(name, self.server.files)
        names, folders = self.listed(query)
        listing = {"kind": "storage#objects", "items": list(map(about, names)), "prefixes": sorted(folders)}
        return self.reply(200, about(name) if name else listing)

    def as_azure(self, container, name, query):
        def about(name):
            body = self.server.files[name]
            return (
                f"<Blob><Name>{name}</Name><Properties><Last-Modified>{_DATE}</Last-Modified>"
                f'<Etag>"{hashlib.sha1(body).hexdigest()}"</Etag><Content-Length>{len(body)}</Content-Length>'
                "<BlobType>BlockBlob</BlobType></Properties></Blob>"
            )

        if not self.headers.get("Authorization", "").startswith("SharedKey account:"):
            return self.reply(403, headers={"x-ms-error-code": "AuthenticationFailed"})
        if container != "texts":
            return self.reply(404, headers={"x-ms-error-code": "ContainerNotFound"})
        if name and name not in self.server.files:
            return self.reply(404, headers={"x-ms-error-code": "BlobNotFound"})
        if name:
            self.headers["Range"] = self.headers.get("x-ms-range", "")
            return self.send_file(name, self.server.files, {"x-ms-blob-type": "BlockBlob", "Last-Modified": _DATE})
        names, folders = self.listed(query)
        entries = [*map(about, names), *(f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders)]
        listing = f'<EnumerationResults ContainerName="texts"><Blobs>{"".join(entries)}</Blobs></EnumerationResults>'
        return self.reply(200, listing.encode(), {"Content-Type": "application/xml"})
