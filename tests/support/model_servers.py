import hashlib
import random
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from petalgate.cluster.file_server import run_file_server
from petalgate_common.config.values import join_address
from petalgate_common.model_store.store import FileInfo, Manifest, ModelStore
from petalgate_common.security.secret import Secret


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
            # A reader of a safetensors header asks for a range from the start, and leaves once it has the header.
            if not re.fullmatch(r"bytes=0-\d+", self.headers.get("Range", "")):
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
def file_bytes():
    return 10 * 2**10


@pytest.fixture
def file_server(tmp_path, file_bytes):
    """A file server on loopback that holds `held.safetensors` and lacks `absent.safetensors`."""
    data, secret = random.Random(0).randbytes(file_bytes), Secret("s" * 24)
    info = FileInfo(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
    shards = {"held.safetensors": info, "absent.safetensors": None}
    store = ModelStore(folder=tmp_path / "model", blobs=tmp_path / "blobs")
    store.set_manifest(Manifest(model="m", revision=None, num_blocks=1, texts={}, shards=shards))
    (tmp_path / "copy").write_bytes(data)
    store.put("held.safetensors", info.sha256, tmp_path / "copy")
    with socket.create_server(("127.0.0.1", 0)) as listener, run_file_server(listener, store, secret):
        address = listener.getsockname()
        yield SimpleNamespace(
            address=address,
            host_port=join_address(*address),
            data=data,
            secret=secret,
            store=store,
            info=info,
        )
