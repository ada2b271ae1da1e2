"""A stand-in for the Hugging Face Hub on this machine, with the calls that an upload makes."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

TOKEN = "hf_madeUpForTests"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        if name not in self.server.repos:
            return self.reply(404, {"error": "Not found"})
        return self.reply(200, {"id": name, "private": self.server.repos[name]["private"]})

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply(200, {})

    def do_POST(self):
        body, url = self.body(), self.server.url
        if (given := self.headers["Authorization"]) != f"Bearer {TOKEN}":
            return self.reply(401, {"error": f"Invalid credentials: {given}"})
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if "safetensors" in path else "regular" for path in paths}
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            return self.reply(200, {"files": files})
        if self.path.endswith("/objects/batch"):
            objects = [
                one | {"actions": {"upload": {"href": f"{url}/blobs/{one['oid']}"}}}
                for one in json.loads(body)["objects"]
            ]
            return self.reply(200, {"objects": objects})
        if "/commit/" in self.path:
            return self.commit([json.loads(line) for line in body.splitlines()])
        return self.reply(200 if self.path == "/api/validate-yaml" else 404, {})

    def create(self, request):
        name = f"{request['organization'] or 'me'}/{request['name']}"
        status = 409 if name in self.server.repos else 200
        private = request.get("private") or request.get("visibility") == "private"
        self.server.repos.setdefault(name, {"private": private, "files": {}})
        self.reply(status, {"url": f"{self.server.url}/{name}"})

    def commit(self, lines):
        name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
        for file in (line["value"] for line in lines if line["key"] != "header"):
            self.server.repos[name]["files"][file["path"]] = (
                self.server.blobs[file["oid"]]
                if "oid" in file
                else base64.b64decode(file["content"])
            )
        self.reply(200, {"commitUrl": f"{self.server.url}/{name}/commit/1", "commitOid": "1"})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply(self, status, value):
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def stand_in_hub():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.repos, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
