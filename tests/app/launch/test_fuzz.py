"""Whatever the commands parse gives a value or a plain error. FUZZ_EXAMPLES asks for a longer run."""

import asyncio
import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate.bench.serve import client as bench
from petalgate.bench.serve.results import summarise
from petalgate.bench.settings import ServeSettings
from petalgate.cli.terminal import client as terminal
from petalgate.cli.terminal.settings import ChatSettings
from petalgate.cluster.heartbeat import local_node_addresses
from petalgate.cluster.machine_state import open_machine_state
from petalgate.launch.static_file import read_static_file
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.signed_http import RefusedError, signed_request
from petalgate_common.config.launch_settings import JoinSettings, PlanSettings, StartSettings, UpSettings
from petalgate_common.config.loading import validate_settings
from petalgate_common.errors import StartupError
from petalgate_common.model_store.store import read_manifest
from petalgate_common.security.secret import Secret
from tests.app.launch.test_static_file import FILE

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))

_PIECES = [
    *'[]{}"=:,./%?@#-\n\r\0 é',
    "[[node]]",
    "true",
    "null",
    "-1",
    "1e999",
    "9" * 400,
    "\ufeff",
    "::",
    "G",
    "[]",
]
_CONTENT = {"sha256": "a" * 64, "size": 1}
_MANIFEST = {
    "format": 1,
    "model": "m",
    "revision": None,
    "num_blocks": 4,
    "texts": {"a": _CONTENT},
    "shards": {"b": None},
}
_CHUNK = {
    "choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}],
    "usage": {"completion_tokens": 1},
}
_DEFAULTS = {"dtype": "auto", "quantize": "none", "max_context": None}
# Not /cluster/probes, which would connect to whatever an edit made of an address. It has the same endpoints.
_MESSAGES = {
    "card": {
        "manifest": _MANIFEST,
        "local": False,
        "dht_prefix": None,
        "chat_template": "",
        "defaults": _DEFAULTS,
    },
    "machines": {
        "id": "a" * 16,
        "endpoints": {"files": ["", 1]},
        "spans": [[0, 2]],
        "files": {"a": _CONTENT},
    },
    "claims": {"machine": "b" * 16, "num_blocks": 2},
}


@st.composite
def mangled(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        piece = draw(st.sampled_from(_PIECES) | st.text(max_size=3))
        text = text[:at] + piece + text[at + draw(st.integers(0, 8)) :]
    return text


_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.sampled_from(_PIECES),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "address"]), inner),
    max_leaves=4,
)


@st.composite
def reshaped(draw, value):
    """Well-formed, but with one part replaced."""
    if not (value and isinstance(value, dict | list) and draw(st.integers(0, 4))):
        return draw(_values)
    key, copy = (
        draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))),
        value.copy(),
    )
    copy[key] = draw(reshaped(value[key]))
    return copy


def documents(value):
    return (mangled(json.dumps(value)) | reshaped(value).map(json.dumps)).map(str.encode)


@st.composite
def files_with_a_wrong_value(draw):
    lines = FILE.splitlines()
    at = draw(st.sampled_from([index for index, line in enumerate(lines) if "=" in line]))
    value = (
        json.dumps(draw(_values))
        .replace('":', '" =')
        .replace("null", "1979-05-27")
        .replace("Infinity", "inf")
    )
    return "\n".join([*lines[:at], f"{lines[at].partition('=')[0]}= {value}", *lines[at + 1 :]])


@fuzz
@given(text=mangled(FILE) | files_with_a_wrong_value())
def test_the_static_file(tmp_path, text):
    (path := tmp_path / "c.toml").write_bytes(text.encode())
    try:
        _, gateway, processes = read_static_file(StartSettings(file=path))
    except StartupError as error:
        assert "c.toml" in str(error)
    else:
        assert gateway.port and all(entry.host and 0 <= entry.port < 2**16 for entry in processes)


@fuzz
@given(
    url=mangled("https://[fd00::1]:8000/v1"),
    host=mangled("10.0.0.1"),
    memory=mangled("24G,1.5GiB"),
    span=mangled("0:4"),
)
def test_arguments(url, host, memory, span):
    with contextlib.suppress(StartupError):
        name, port = GatewayClient(validate_settings(JoinSettings, {"url": url}, {}).url, Secret("")).address
        assert name and 0 < port < 2**16
    with contextlib.suppress(StartupError):
        assert not set(validate_settings(UpSettings, {"announce": host}, {}).announce) & set(" /[\n")
    with contextlib.suppress(StartupError):
        assert min(validate_settings(PlanSettings, {"memory": [memory]}, {}).memory) > 0
    with contextlib.suppress(StartupError):
        start, stop = validate_settings(UpSettings, {"blocks": span}, {}).blocks
        assert 0 <= start < stop


@fuzz
@given(
    manifest=documents(_MANIFEST),
    record=documents({"format": 1, "id": "a" * 16, "ports": {"files": 1}, "chosen": [[0, 2], 4]}),
    peer=mangled("/ip4/10.0.0.1/tcp/31337/p2p/Qm1"),
)
def test_stored_files(tmp_path, manifest, record, peer):
    (tmp_path / ".manifest.json").write_bytes(manifest)
    with contextlib.suppress(StartupError):
        assert all((tmp_path / name).resolve().parent == tmp_path for name in read_manifest(tmp_path).files)
    (path := tmp_path / "machines/m-0/machine.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(record)
    with contextlib.suppress(StartupError), open_machine_state(tmp_path, "m") as state:
        assert all(0 < port < 2**16 for port in state.record.ports.values())
    assert path.read_bytes() == record
    (tmp_path / "Qm1.peer").write_bytes(peer.encode())
    assert all(local_node_addresses(tmp_path).values())


@fuzz
@given(body=documents({"error": {"code": "c", "message": "m"}}))
def test_log_lines(capsys, body):
    message = body.decode()
    LogMux("join", "text").info(message)
    LogMux("join", "json").relay("node-0", body.decode())
    text, line, _ = capsys.readouterr().err.split("\n")
    assert (text[:4], json.loads(line)["process"]) == ("join", "node-0")


@pytest.fixture(scope="module")
def gateway(module_launch):
    return module_launch.gateway(secret="s" * 24)


@pytest.mark.parametrize("route", _MESSAGES)
@fuzz
@given(data=st.data())
def test_the_gateways_cluster_routes(gateway, route, data):
    def post(route, body):
        try:
            with signed_request(gateway.url, "POST", f"/cluster/{route}", body, Secret("s" * 24)) as response:
                return response.status_code
        except RefusedError as error:
            return error.status

    assert post("card", json.dumps(_MESSAGES["card"]).encode()) == 200
    assert post(route, data.draw(documents(_MESSAGES[route]))) in (200, 400, 429)


@pytest.fixture(scope="module")
def server():
    """Answers every POST with its `events`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + server.events)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@fuzz
@given(event=documents(_CHUNK) | documents({"error": {"message": "m"}}))
def test_the_streams_that_chat_and_bench_read(server, event):
    server.events = b"data: %s\n\ndata: [DONE]\n\n" % event
    with contextlib.suppress(terminal.CallError):
        for chunk in terminal.ApiClient(ChatSettings(url=server.url)).stream("/", {}):
            assert chunk.error is None

    async def measure():
        async with contextlib.aclosing(bench.LoadClient(ServeSettings(url=server.url, model="m"))) as client:
            return await client.stream("hi", 0)

    assert summarise([asyncio.run(measure())], 1, 1).requests == 1
