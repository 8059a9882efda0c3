"""A Hugging Face hub on a loopback port, with just the routes that a download uses."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """`repositories` has the content of each file of each repository. `downloads` lists the files that were sent."""

    def __init__(self, repositories, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = repositories
        self.downloads = []
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, name, *route = [*unquote(urlsplit(self.path).path).removeprefix("/api/models")[1:].split("/"), ""]
        repository = f"{owner}/{name}"
        files = self.server.repositories.get(repository)
        if files is None:
            self._reply(b"", status=404, **{"X-Error-Code": "RepoNotFound"})
        elif route[0] == "resolve":
            path = "/".join(route[2:-1])
            if self.command == "GET":
                self.server.downloads.append(path)
            self._reply(files[path], ETag=f'"{_hash(files[path])}"', **{"X-Repo-Commit": _COMMIT})
        elif route[0] == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _hash(data)} for path, data in files.items()
            ]
            self._reply(json.dumps(tree).encode())
        else:
            info = {"id": repository, "sha": _COMMIT, "siblings": [{"rfilename": path} for path in files]}
            self._reply(json.dumps(info).encode())

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _hash(data):
    return hashlib.sha1(data).hexdigest()
