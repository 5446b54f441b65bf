"""A stand-in for Google Cloud Storage that a whole run can live in: enough for gcsfs, Orbax and TensorStore.

Like the real one, it has no append and cannot rename a folder.
"""

import contextlib
import itertools
import json
import re
import threading

from tests.data.stand_ins import Bucket, serving


class RunBucket(Bucket):
    do_DELETE = do_PUT = Bucket.handle_any

    def describe(self, name):
        times = dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z")
        return super().describe(name) | times | {"generation": str(self.server.generations[name])}

    def store(self, name, content):
        self.server.objects[name], self.server.generations[name] = content, next(self.server.counter)
        return self.describe(name)

    def answer(self, path, query, body):
        with self.server.lock:
            name = query.get("name") or path.partition("/b/bucket/o")[2].lstrip("/")
            generation = str(self.server.generations[name]) if name in self.server.objects else "0"
            if query.get("ifGenerationMatch", generation) != generation:
                self.reply({"error": {"code": 412, "message": "Precondition Failed"}}, 412)
            elif generation != "0" and query.get("ifGenerationNotMatch") == generation:
                self.reply(b"", 304)
            elif path.startswith("/upload/"):
                self.upload(name, query, body)
            elif (copied := re.match("(.*)/(rewrite|move)To/", name)) and copied[
                1
            ] not in self.server.objects:
                self.reply({"error": {"code": 404, "message": "Not Found"}}, 404)
            elif "/rewriteTo/" in name:
                source, _, target = name.partition("/rewriteTo/b/bucket/o/")
                self.reply({"done": True, "resource": self.store(target, self.server.objects[source])})
            elif "/moveTo/" in name:
                source, _, target = name.partition("/moveTo/o/")
                self.reply(self.store(target, self.server.objects.pop(source)))
            elif self.command == "DELETE" and generation != "0":
                del self.server.objects[name]
                self.reply(b"", 204)
            elif query.get("alt") == "media" and generation != "0":
                self.download(self.server.objects[name], generation)
            elif path.rstrip("/").endswith("/b/bucket"):
                self.reply({"kind": "storage#bucket", "name": "bucket"})
            else:
                super().answer(path, query, body)

    def upload(self, name, query, body):
        kind, uploads = query.get("uploadType"), self.server.uploads
        if "upload_id" in query:
            name, content = uploads[query["upload_id"]]
            content += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return self.reply(b"", 308, {"Range": f"bytes=0-{len(content) - 1}"})
            self.reply(self.store(name, bytes(content)))
        elif kind == "resumable":
            number = str(next(self.server.counter))
            uploads[number] = json.loads(body)["name"], bytearray()
            self.reply(
                b"", 200, {"Location": f"{self.server.url}/upload/storage/v1/b/bucket/o?upload_id={number}"}
            )
        elif kind == "media":
            self.reply(self.store(name, body))
        else:
            boundary = b"--" + self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            about, content = (
                re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in body.split(boundary)[1:3]
            )
            self.reply(self.store(json.loads(about)["name"], content[:-1]))

    def download(self, content, generation):
        headers, status = {"x-goog-generation": generation}, 200
        if wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(wanted[1]) if wanted[1] else max(0, len(content) - int(wanted[2]))
            stop = min(int(wanted[2]) + 1, len(content)) if wanted[1] and wanted[2] else len(content)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            content, status = content[start:stop], 206
        self.reply(content, status, headers)


@contextlib.contextmanager
def run_bucket(handler=RunBucket):
    """Yields the server. Its `variables` point every client at it, and at no other address."""
    with serving(handler) as server:
        server.generations, server.uploads = {}, {}
        server.counter, server.lock = itertools.count(1), threading.Lock()
        loopback = server.url.removeprefix("http://")
        server.variables = {
            "STORAGE_EMULATOR_HOST": server.url,
            "TENSORSTORE_GCS_HTTP_URL": server.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], loopback),
        }
        yield server
