import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from petalgate.launch.depot import run_depot
from petalgate_proto.secret import Secret
from petalgate_proto.shelf import Content, Manifest, Shelf


@pytest.fixture
def hub(zoo, tmp_path):
    """A model hub on loopback that serves the zoo's folders as `zoo/NAME`, and notes what is downloaded."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, name, *_, file = self.path.split("/")
            path = zoo.folder / name / file
            code = (
                "GatedRepo"
                if name == "gated"
                else "EntryNotFound"
                if path.parent.exists()
                else "RepoNotFound"
            )
            self.data = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if self.data else 403 if name == "gated" else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(
                *(("ETag", hashlib.sha256(self.data).hexdigest()) if self.data else ("X-Error-Code", code))
            )
            self.send_header("Content-Length", str(len(self.data)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            server.downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(self.data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloads = []
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture
def depot(tmp_path):
    """A depot on loopback that holds `held.safetensors` and lacks `absent.safetensors`."""
    data, secret = bytes(range(256)) * 40, Secret("s" * 24)
    content = Content(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
    shards = {"held.safetensors": content, "absent.safetensors": None}
    shelf = Shelf(folder=tmp_path / "shelf", blobs=tmp_path / "blobs")
    shelf.dedicate(Manifest(model="m", revision=None, num_blocks=1, texts={}, shards=shards))
    (tmp_path / "copy").write_bytes(data)
    shelf.put("held.safetensors", content.sha256, tmp_path / "copy")
    with socket.create_server(("127.0.0.1", 0)) as listener, run_depot(listener, shelf, secret):
        yield SimpleNamespace(
            address=listener.getsockname(), data=data, secret=secret, shelf=shelf, content=content
        )
