"""A stand-in for the hub on loopback. As there, a GGUF file's bytes come by redirect from another server."""

import contextlib
import hashlib
import json
import re
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class StandInHub:
    """Serves each folder under `root` as the repository `org/FOLDER`."""

    def __init__(self, root):
        self.root = root
        self.commit = "a" * 40
        # Each request's path, and the tokens that reached the storage server.
        self.requests, self.storage_tokens = [], []
        self.sent_bytes = 0
        # By file name, the status to answer with in its place.
        self.statuses = {}
        # A mirror's 404 has none of the hub's own headers, and its listing has only names.
        self.mirror = False
        self.serves_ranges = True
        # The most bytes that one answer brings, and that all of them may still bring.
        self.cut_after = self.budget = 2**60
        # Takes a file's bytes, and gives those to send.
        self.alter = bytes
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        # The hub's client follows a redirect within one host name, whatever the port.
        self.url = f"http://127.0.0.1:{self._servers[0].server_port}"
        self.storage_url = f"http://localhost:{self._servers[1].server_port}"
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        while self._servers:
            server = self._servers.pop()
            server.shutdown()
            server.server_close()

    def env(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}

    def use(self, monkeypatch, home):
        """Makes this process a machine with its cache in `home`. The client reads its variables at import."""
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        if stored := re.fullmatch(r"/storage/(.+)", path):
            hub.storage_tokens += self.headers.get_all("Authorization", [])
            return self._send_range(hub.alter((hub.root / stored[1]).read_bytes()))
        asked = re.fullmatch(r"(?:/api/models)?/org/([^/]+)(?:/(?:revision|resolve)/([^/]+)/?(.*))?", path)
        if not (asked and (repo := hub.root / asked[1]).is_dir()):
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        if asked[2] not in (None, "main", hub.commit):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if status := hub.statuses.get(asked[3] or "listing"):
            return self._answer(status, {})
        if not asked[3]:
            files = [_entry(repo, file) for file in repo.rglob("*") if file.is_file()]
            files = [{"rfilename": file["rfilename"]} for file in files] if hub.mirror else files
            listing = {"id": f"org/{asked[1]}", "sha": hub.commit, "siblings": files}
            return self._answer(200, {}, json.dumps(listing).encode())
        headers = {"X-Repo-Commit": hub.commit}
        if not (file := repo / asked[3]).is_file():
            return self._answer(404, {} if hub.mirror else headers | {"X-Error-Code": "EntryNotFound"})
        data = file.read_bytes()
        etag = f'"{hashlib.sha256(data).hexdigest()}"'
        if file.suffix != ".gguf":
            return self._answer(200, headers | {"ETag": etag}, data)
        location = f"{hub.storage_url}/storage/{asked[1]}/{urllib.parse.quote(asked[3])}"
        return self._answer(
            302, headers | {"X-Linked-Etag": etag, "X-Linked-Size": len(data), "Location": location}
        )

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _send_range(self, data):
        hub, asked = self.server.hub, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        status, headers = 200, {"ETag": '"stored"'}
        if asked and hub.serves_ranges:
            status, headers = 206, {"Content-Range": f"bytes {asked[1]}-{asked[2]}/{len(data)}"}
            data = data[int(asked[1]) : int(asked[2]) + 1]
        count = min(len(data), hub.cut_after, hub.budget) if self.command == "GET" else 0
        hub.sent_bytes, hub.budget = hub.sent_bytes + count, hub.budget - count
        self._answer(status, headers | {"Content-Length": len(data)}, data[:count])

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(OSError):
                self.wfile.write(body)


def _entry(repo, file):
    data = file.read_bytes()
    lfs = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 134}
    return {"rfilename": file.relative_to(repo).as_posix(), "size": len(data), "lfs": lfs}
