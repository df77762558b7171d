"""The file server and its client, on loopback."""

import contextlib
import io
import os
import socket
import sys

import httpx
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate_common.model_store import server
from petalgate_common.model_store.hashes import file_digest
from petalgate_common.model_store.store import ShardSlice
from petalgate_common.model_store.transfer import PeerClient, SourceError
from petalgate_common.security.secret import Secret
from tests.support.processes import wait_for

NAME = "held.safetensors"
TARGET = f"/files/{NAME}?from=0"


def get(file_server, target, secret=None, **headers):
    headers = {"Authorization": str((secret or file_server.secret).sign("GET", target))} | headers
    return httpx.get(f"http://{file_server.host_port}{target}", headers=headers, trust_env=False)


def signed_head(file_server, target=TARGET):
    signature = file_server.secret.sign("GET", target)
    return f"GET {target} HTTP/1.1\r\nHost: x\r\nAuthorization: {signature}\r\n\r\n".encode()


def connect(file_server):
    return socket.create_connection(file_server.address, 10)


def read_to_end(connection):
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(2**20):
            received += chunk
    return bytes(received)


def open_connections(file_server):
    ours = psutil.Process().net_connections("tcp")
    return sum(each.laddr == file_server.address and each.status != "LISTEN" for each in ours)


@pytest.fixture
def peer(file_server):
    return PeerClient(file_server.host_port, file_server.secret)


def test_it_serves_only_the_models_files_and_only_to_the_secret(file_server):
    assert get(file_server, TARGET).content == file_server.data
    assert get(file_server, f"/files/{NAME}?from=7", Range="bytes=0-1").content == file_server.data[7:]
    past_the_end = get(file_server, f"/files/{NAME}?from={len(file_server.data)}")
    assert (past_the_end.status_code, past_the_end.content) == (200, b"")
    assert get(file_server, TARGET, Authorization="").status_code == 401
    assert get(file_server, TARGET, Secret("x" * 24)).status_code == 401
    for name in ("absent.safetensors", ".manifest.json", "..%2Fcopy"):
        assert get(file_server, f"/files/{name}?from=0").status_code == 404


def test_it_takes_a_signature_once(file_server):
    signature = str(file_server.secret.sign("GET", TARGET))
    assert [get(file_server, TARGET, Authorization=signature).status_code for _ in range(2)] == [206, 401]


@settings(max_examples=50)
@given(start=st.integers(0, 5000), at=st.integers(0, 200), cut=st.integers(0, 8), piece=st.binary(max_size=3))
def test_a_damaged_request_gets_the_right_bytes_or_none(file_server, caplog, start, at, cut, piece):
    request = signed_head(file_server, f"/files/{NAME}?from={start}")
    damaged = request[:at] + piece + request[at + cut :]
    with connect(file_server) as connection:
        connection.sendall(damaged + b"\r\n\r\n")
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    if damaged == request:
        assert body == file_server.data[start:]
    elif head.startswith(b"HTTP/1.1 2"):
        # Bytes after the request may end the connection early.
        assert file_server.data[start:].startswith(body)
    else:
        assert head.startswith(b"HTTP/1.1 4") and len(body) < 200
    assert "Traceback" not in caplog.text


@settings(max_examples=50)
@given(at=st.integers(1, 30), cut=st.integers(0, 8), piece=st.text("./%?#=&-09é\0", max_size=20))
def test_any_signed_target_gets_the_end_of_the_file_or_a_refusal(file_server, caplog, at, cut, piece):
    target = TARGET[:at] + piece + TARGET[at + cut :]
    with connect(file_server) as connection:
        connection.sendall(signed_head(file_server, target))
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    if head.startswith(b"HTTP/1.1 2"):
        assert body == file_server.data[int(target.rpartition("=")[2]) :]
    else:
        assert head.startswith(b"HTTP/1.1 4") and "Traceback" not in caplog.text


def test_connections_are_bounded_and_an_unfinished_request_loses_its_place(file_server, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(server, "_REQUEST_SECONDS", 1)
    with connect(file_server) as silent, connect(file_server) as slow:
        slow.sendall(b"GET /files/")
        with pytest.raises(httpx.TransportError):
            get(file_server, TARGET)
        assert read_to_end(silent) == read_to_end(slow) == b""
    assert get(file_server, TARGET).content == file_server.data


@pytest.mark.parametrize("file_bytes", [32 * 2**20])
def test_a_client_that_stops_reading_is_cut_off(file_server, monkeypatch):
    monkeypatch.setattr(server, "_STALL_SECONDS", 0.2)
    with connect(file_server) as connection:
        connection.sendall(signed_head(file_server))
        assert connection.recv(12) == b"HTTP/1.1 206"
        wait_for(lambda: not open_connections(file_server), "the server to close the connection")
        assert len(read_to_end(connection)) < len(file_server.data)


@pytest.mark.parametrize("intact", [True, False])
def test_a_download_resumes_and_is_checked_whole(file_server, peer, tmp_path, intact):
    (tmp_path / "blob.part").write_bytes(file_server.data[:1000] if intact else bytes(1000))
    if not intact:
        with pytest.raises(SourceError, match="another SHA-256"):
            peer.download(NAME, file_server.info, tmp_path / "blob")
        assert not list(tmp_path.glob("blob")) + list(tmp_path.glob("*.part"))
    peer.download(NAME, file_server.info, tmp_path / "blob")
    assert (tmp_path / "blob").read_bytes() == file_server.data


def test_a_shard_in_several_ranges_of_a_file_arrives_whole(file_server, peer, tmp_path):
    data, store = file_server.data, file_server.store
    (tmp_path / "scattered").write_bytes(b"--" + data[:300] + b"---" + data[300:] + b"-")
    store.put("whole", "a" * 64, tmp_path / "scattered")
    ranges = (2, 302), (305, len(data) + 5)
    store.put_slice(NAME, ShardSlice(content=file_server.info, file="whole", ranges=ranges))
    peer.download(NAME, file_server.info, tmp_path / "blob")
    assert (tmp_path / "blob").read_bytes() == data


@pytest.mark.parametrize("file_bytes", [8 * 2**20])
def test_a_download_is_hashed_as_it_arrives_and_never_read_back(file_server, peer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # The first one imports what both ends need.
    peer.download(NAME, file_server.info, tmp_path / "first")
    before = psutil.Process().io_counters().read_chars
    peer.download(NAME, file_server.info, tmp_path / "blob")
    assert file_digest(tmp_path / "blob") == file_server.info.sha256
    # The server, which is in this process, reads it once.
    assert (psutil.Process().io_counters().read_chars - before) / len(file_server.data) < 1.1


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(file_server, peer, tmp_path, monkeypatch, terminal):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    peer.download(NAME, file_server.info, tmp_path / "blob")
    assert "10.0/10.0 KiB" in screen.getvalue() if terminal else not screen.getvalue()


@pytest.mark.parametrize("file_bytes", [32 * 2**20])
def test_the_server_stops_reading_a_file_when_its_client_leaves(file_server, monkeypatch, caplog):
    sent, respond = [], server.FileResponse.__call__

    async def counting(self, scope, receive, send):
        async def count(message):
            sent.append(len(message.get("body", b"")))
            await send(message)

        try:
            # Some versions of Starlette and uvicorn notice a disconnect themselves. With this scope, none does.
            await respond(self, scope | {"asgi": {"spec_version": "2.4"}}, receive, count)
        finally:
            sent.append(None)

    monkeypatch.setattr(server.FileResponse, "__call__", counting)
    with connect(file_server) as connection:
        connection.sendall(signed_head(file_server))
        assert connection.recv(12) == b"HTTP/1.1 206"
    wait_for(lambda: None in sent, "the end of the response")
    assert sum(sent[:-1]) < len(file_server.data) / 2
    assert "Traceback" not in caplog.text


def test_a_download_is_on_the_disk_before_it_gets_its_name(file_server, peer, tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, blob.exists())))
    peer.download(NAME, file_server.info, blob := tmp_path / "blob")
    assert (len(file_server.data), False) in synced
