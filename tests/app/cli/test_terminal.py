"""`petalgate status` and `petalgate chat`, as processes, in pipes and on a terminal."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

import grpc
import pytest

from petalgate.cli.terminal.chat import only_chat_model
from petalgate.cli.terminal.client import ApiClient, CallError
from petalgate.cli.terminal.schemas import ModelList
from petalgate.cli.terminal.settings import ChatSettings
from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.processes import PETALGATE, free_port, wait_for

ESCAPE = "\x1b]0;title\x07"
NODE = {"peer_id": "QmSomeNode123456", "blocks": {"start": 0, "end": 2}, "step_seconds": 0.012}
COMPLETE = {"num_blocks": 2, "nodes": [{**NODE, "kv_used_tokens": 7, "kv_capacity_tokens": 4096}]}
INCOMPLETE = {
    "num_blocks": 4,
    "nodes": [NODE],
    "phase": pb.PHASE_INCOMPLETE,
    "missing_blocks": [{"start": 2, "end": 4}],
}


@pytest.fixture
def start():
    """Every command gets a proxy that is not there, and must not use it."""
    with contextlib.ExitStack() as stack:

        def start(*words, **streams):
            env = {
                key: value
                for key, value in os.environ.items()
                if not re.match("(?i)petalgate_|no_proxy", key)
            }
            env |= dict.fromkeys(
                ("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{free_port()}"
            )
            streams = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                **streams,
            }
            process = stack.enter_context(
                subprocess.Popen([PETALGATE, *words], env=env | {"TERM": "xterm"}, **streams)
            )
            stack.callback(process.kill)
            return process

        yield start


def outcome(process, stdin=b""):
    out, err = process.communicate(stdin, timeout=60)
    return process.returncode, out.decode(), err.decode()


class Terminal:
    def __init__(self, start, *words):
        self._master, slave = pty.openpty()
        self.process = start(*words, stdin=slave, stdout=slave, stderr=slave)
        self.seen = b""
        self._read_to = 0
        os.close(slave)

    def wait_for(self, text):
        def shown():
            if select.select([self._master], [], [], 0)[0]:
                self.seen += os.read(self._master, 65536)
            return self.seen.find(text.encode(), self._read_to) + 1

        self._read_to = wait_for(shown, repr(text), 30)

    def enter(self, line):
        self.wait_for("> ")
        os.write(self._master, line.encode() + b"\n")


def take_call(worker):
    """The next call, and its messages."""
    call = worker.next_call()
    chat = worker.tokenized[-1].chat
    return call, [turn["content"] for turn in json.loads(chat.messages_json)]


def test_status_shows_the_map_and_tables_or_json(pool, start):
    gateway, worker = pool(COMPLETE)
    table, document = (start("status", "--url", f"{gateway.url}/v1/", *more) for more in ([], ["--json"]))
    code, out, err = outcome(table)
    assert (code, err) == (0, "")
    assert f"org/name  2 blocks  serving  context length {worker.state.window:,}" in out
    assert re.search(r"123456 +━{8} +0:2", out)
    assert re.search(r"123456 +0:2 +0 +7 / 4,096 +12.0 ms", out)
    assert re.search(rf"{worker.state.id} +ready +0 / 8 +0 +{worker.address}", out)
    code, out, _ = outcome(document)
    assert (code, json.loads(out)["nodes"]) == (0, gateway.status()["nodes"])


def test_status_and_chat_tell_the_kinds_of_several_models_apart(pool, start):
    node = {**NODE, "version": "0.0.7"}
    embedding = {"model": "org/embed", "kind": pb.MODEL_KIND_EMBEDDING, "local": True, "version": "0.0.8"}
    gateway, *workers = pool({**COMPLETE, "nodes": [node]}, embedding)
    embedder, chatter = sorted(workers, key=lambda worker: worker.state.model)
    table = start("status", "--url", gateway.url)
    chat = start("chat", "hi", "--url", gateway.url, stdin=subprocess.DEVNULL)
    chatter.next_call().finish("hello")
    assert outcome(chat, None) == (0, "hello\n", "")
    code, out, _ = outcome(table)
    sections = {text.split()[0]: text for text in re.split(r"(?m)^(?=org/|Process)", out) if text}
    assert code == 0
    for worker, kind in [(embedder, "embedding"), (chatter, "chat")]:
        section = sections[worker.state.model]
        assert section.splitlines()[0].endswith(f"{kind} model")
        assert [each for each in workers if each.address in section] == [worker]
    versions = dict(line.split()[:2] for line in sections["Process"].splitlines()[1:5])
    assert versions == {
        "gateway": version("petalgate"),
        "123456": "0.0.7",
        embedder.state.id: "0.0.8",
        chatter.state.id: "-",
    }

    embedder.state.phase = pb.PHASE_DRAINING
    gateway.wait_until(lambda status: not all(model["ready"] for model in status["models"]), "the drain")
    embedder.die()
    gateway.wait_until(lambda status: any(worker["stopped"] for worker in status["workers"]), "its end")
    code, out, _ = outcome(start("status", "--url", gateway.url))
    assert (code, "blocks  stopped" in out, "unavailable" in out) == (0, True, False)


def test_chat_chooses_the_only_chat_model_or_says_why_not():
    def choose(*served):
        return only_chat_model(ModelList(data=served))

    chat, rerank = {"id": "a", "root": "a", "kind": "chat"}, {"id": "c", "kind": "rerank"}
    assert (choose(), choose({"id": "of-the-release"})) == (None, "of-the-release")
    assert choose({**chat, "id": "short"}, chat, rerank) == "a"
    with pytest.raises(CallError, match=r"--model: a, b$"):
        choose(chat, {"id": "b", "kind": "chat"}, rerank)
    with pytest.raises(CallError, match=r"no chat model is served, only c \(rerank\)"):
        choose(rerank)


def test_status_fails_on_a_gap_and_gives_the_command_that_fills_it(pool, start):
    gateway, _ = pool({**INCOMPLETE, "model": "org/" + "long" * 30})
    table, document = (start("status", "--url", gateway.url, *more) for more in ([], ["--json"]))
    code, out, err = outcome(table)
    assert code == outcome(document)[0] == 1
    assert "cannot be served: no node serves blocks 2:4" in err
    assert re.search(r"missing +·{8}x{8} +2:4", out)
    assert gateway.status()["models"][0]["gaps"][0]["command"] in out


def test_watch_follows_changes_outlives_the_gateway_and_prints_no_peers_escapes(pool, start):
    gateway, worker = pool({**COMPLETE, "model": f"[/bold]{ESCAPE}"})
    lines = start("status", "--watch", "--json", "--url", gateway.url)
    terminal = Terminal(start, "status", "--watch", "--url", gateway.url)
    terminal.wait_for("[/bold]")
    worker.state.active = 5
    terminal.wait_for("5 / 8")
    wait_for(
        lambda: json.loads(lines.stdout.readline())["workers"][0]["active"] == 5, "a line with the change"
    )
    gateway.process.close()
    terminal.wait_for("no gateway listens")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.process.wait(30) == 0
    assert ESCAPE.encode() not in terminal.seen


def test_keys_certificates_and_wrong_urls_are_explained(launch, start, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    url = ["--url", launch.gateway(api_key="k", tls_cert=cert, tls_key=key).url]
    cases = {
        "is not trusted": url,
        "cannot read --ca-file": [*url, "--ca-file", key],
        "give it with --api-key": [*url, "--ca-file", cert],
        "no worker has connected": [*url, "--ca-file", cert, "--api-key", "k"],
        "no gateway listens": ["--url", f"http://127.0.0.1:{free_port()}"],
        "--url: Port out of range": ["--url", "http://127.0.0.1:99999"],
    }
    for expected, words in cases.items():
        code, _, err = outcome(start("status", *words))
        assert (code, err.count("\n")) == (1, 1), err
        assert expected in err


def test_chat_in_a_pipe_streams_the_reply_and_nothing_else(pool, start):
    gateway, worker = pool({})
    process = start("chat", "Sum up:", "--url", gateway.url, "--system", "Be brief.", "--max-tokens", "9")
    process.stdin.write("Grüße\n".encode("utf-16"))
    process.stdin.close()
    call, messages = take_call(worker)
    assert (messages, call.request.prompts[0].max_tokens) == (["Be brief.", "Sum up:\n\nGrüße"], 9)
    call.say("<think>hmm</think>one")
    assert process.stdout.read(3) == b"one"
    call.finish(" twö")
    assert (process.stdout.read().decode(), process.stderr.read(), process.wait()) == (" twö\n", b"", 0)


def test_chat_in_a_pipe_fails_with_the_cause(pool, start):
    gateway, worker = pool({}, max_body="1K")
    cases = [(b"", "nothing to ask"), (b"\xff", "not UTF-8"), (b"a" * 2**23, "--max-body")]
    for stdin, expected in cases:
        code, out, err = outcome(start("chat", "--url", gateway.url), stdin)
        assert (code, out) == (1, "")
        assert expected in err
    for fail, expected in [
        (lambda call: call.end(grpc.StatusCode.INVALID_ARGUMENT, "no good"), "no good"),
        (lambda call: gateway.process.close(), "connection"),
    ]:
        process = start("chat", "hi", "--url", gateway.url, stdin=subprocess.DEVNULL)
        call = worker.next_call()
        call.say("half")
        assert process.stdout.read(4) == b"half"
        fail(call)
        code, _, err = outcome(process, None)
        assert (code, err.count("\n")) == (1, 1)
        assert expected in err


def test_chat_on_a_terminal_where_ctrl_c_stops_the_reply_only(pool, start):
    gateway, worker = pool({})
    terminal = Terminal(start, "chat", "--url", gateway.url)
    terminal.enter("first")
    call = worker.next_call()
    call.say(f"{ESCAPE}half")
    terminal.wait_for("half")
    terminal.process.send_signal(signal.SIGINT)
    assert call.ended.wait(30)
    terminal.wait_for("stopped")
    assert ESCAPE.encode() not in terminal.seen

    history = ["first", f"{ESCAPE}half", "second"]
    for lines, expected in [(["second"], history), (["/retry"], history), (["/new", "third"], ["third"])]:
        for line in lines:
            terminal.enter(line)
        call, messages = take_call(worker)
        assert messages == expected
        call.finish("done")
        terminal.wait_for("first token in")
    terminal.enter("/quit")
    assert terminal.process.wait(30) == 0


@pytest.fixture(scope="module")
def server():
    """Answers every request with its `response`, and counts them."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.requests += 1
            self.wfile.write(b"HTTP/1.0 " + server.response)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def read_stream(server, response):
    server.response, server.requests = response, 0
    client = ApiClient(ChatSettings(url=f"http://127.0.0.1:{server.server_port}"))
    return [chunk.choices[0].delta.content for chunk in client.stream("/chat", {})]


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b"307 Moved\r\nLocation: /elsewhere\r\n\r\n", "answered 307 Moved; is it a gateway"),
        (b"200 OK\r\n\r\ndata: <html>\n", "did not answer in JSON"),
        (b"200 OK\r\n\r\ndata: []\n", "not a gateway of this version"),
        (b'200 OK\r\n\r\ndata: {"choices": [{"del', "lost in mid-reply"),
    ],
)
def test_the_client_follows_no_redirect_and_explains_another_kind_of_server(server, response, message):
    with pytest.raises(CallError, match=message):
        read_stream(server, response)
    assert server.requests == 1


def test_the_client_splits_at_newlines_only_and_skips_an_overlong_line(server, monkeypatch):
    monkeypatch.setattr("petalgate.cli.terminal.client._MAX_BYTES", 1000)
    events = (
        f'data: {{"choices": [{{"delta": {{"content": "{text}"}}}}]}}\n' for text in ("x" * 2**18, "a\u2028b")
    )
    assert read_stream(server, f"200 OK\r\n\r\n{''.join(events)}data: [DONE]\n".encode()) == ["a\u2028b"]


def test_help_has_examples_and_imports_no_http_client():
    script = "import sys; sys.modules.update(httpx=None); from petalgate.cli import main; main()"
    for name in ("status", "chat"):
        shown = subprocess.check_output([sys.executable, "-c", script, name, "--help"], text=True, timeout=60)
        assert f"Example: petalgate {name}" in shown
