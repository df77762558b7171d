"""Starts Petalgate's roles as a user would, and talks to a gateway."""

import contextlib
import functools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.support.processes import PETALGATE, Process, wait_for

INSTRUMENTED = (sys.executable, "-P", Path(__file__).with_name("instrumented.py"))


def flags(options):
    words = []
    for key, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                words += ["--" + key.replace("_", "-"), *([] if item is True else [str(item)])]
    return words


@dataclass
class Streamed:
    """What a stream has brought so far."""

    chunks: list = field(default_factory=list)
    texts: dict = field(default_factory=dict)
    finishes: dict = field(default_factory=dict)
    usage: dict | None = None
    error: dict | None = None
    done: bool = False

    @property
    def text(self):
        return self.texts.get(0, "")

    @property
    def outcome(self):
        usage = (
            {key: self.usage[key] for key in ("prompt_tokens", "completion_tokens")} if self.usage else None
        )
        return self.texts, self.finishes, usage, self.error, self.done

    def take(self, line):
        if line == "data: [DONE]":
            self.done = True
        elif line.startswith("data: "):
            chunk = json.loads(line[6:])
            self.chunks.append(chunk)
            self.error = chunk.get("error")
            self.usage = chunk.get("usage") or self.usage
            for choice in chunk.get("choices", []):
                text = choice["text"] if "text" in choice else choice["delta"].get("content") or ""
                self.texts[choice["index"]] = self.texts.get(choice["index"], "") + text
                if choice["finish_reason"]:
                    assert choice["index"] not in self.finishes
                    self.finishes[choice["index"]] = choice["finish_reason"]


class Stream(Streamed):
    def __init__(self, response):
        super().__init__()
        self.response = response
        self._lines = response.iter_lines()

    def read(self, until=lambda stream: False):
        """Reads up to the condition, or to the end."""
        while not until(self) and (line := next(self._lines, None)) is not None:
            self.take(line)
        return self

    def close(self):
        self.response.close()


class Gateway:
    def __init__(self, url, process, key=None, verify=True):
        self.url = url
        self.process = process
        self.http = httpx.Client(
            base_url=url,
            timeout=120,
            trust_env=False,
            limits=httpx.Limits(max_connections=None),
            verify=verify,
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )
        self._key = key

    @functools.cached_property
    def sdk(self):
        # Its import takes seconds, and few tests use it.
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "unused", max_retries=0)

    def using(self, key):
        """The same gateway, to the holder of another key."""
        return Gateway(self.url, self.process, key)

    def post(self, **body):
        return self.http.post(_route(body), json=body)

    def complete(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return response.json()

    def text(self, **body):
        choice = self.complete(**body)["choices"][0]
        return choice["text"] if "text" in choice else choice["message"]["content"]

    def stream(self, **body):
        body = {"stream": True, "stream_options": {"include_usage": True}, **body}
        response = self.http.send(self.http.build_request("POST", _route(body), json=body), stream=True)
        assert response.status_code == 200, response.read()
        return Stream(response)

    def status(self):
        return self.http.get("/admin/status").json()

    def wait_until(self, condition, what, timeout=180):
        return wait_for(lambda: condition(self.status()), what, timeout)

    def wait_whole(self, workers, nodes=0):
        def whole(status):
            ready = [worker for worker in status["workers"] if worker["state"] == "ready"]
            lasting = [
                node for node in status["nodes"] if not node["draining"] and node["workers"] == workers
            ]
            return (len(ready), len(lasting)) == (workers, nodes)

        self.wait_until(whole, f"{workers} workers and {nodes} nodes")

    def wait_idle(self):
        def idle(status):
            counts = [status["queued"]]
            counts += [worker[key] for worker in status["workers"] for key in ("active", "waiting")]
            counts += [node[key] for node in status["nodes"] for key in ("active", "kv_used_tokens")]
            return not any(counts)

        self.wait_until(idle, "every count of active work to be zero", timeout=30)


def _route(body):
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


class Launcher(contextlib.ExitStack):
    """Everything that it starts ends with it."""

    def __init__(self, folder, device="cpu", dtype="float32", *, cold=False):
        super().__init__()
        self.folder = Path(folder)
        self.device, self.dtype, self.cold = device, dtype, cold

    def run(self, command, env=None, name="process"):
        process = Process(command, self.folder, env, name, cold=self.cold)
        self.callback(process.close)
        return process

    def role(self, role, *, env=None, program=(PETALGATE,), **options):
        if role != "gateway":
            options = {"device": self.device, "dtype": self.dtype, **options}
        return self.run([*program, role, *flags(options)], env, role)

    def up(self, **options):
        process = self.role("up", **{"port": 0, "logdir": self.folder / "logs", **options})
        return self._client(process.wait_for_log(r"ready at (https?://\S+)/v1")[1], process, options)

    def gateway(self, **options):
        process = self.role("gateway", **{"port": 0, **options})
        return self._client(process.wait_for_log(r"listening on (https?://\S+:\d+)")[1], process, options)

    def keys(self, *words, env=None, **options):
        """What `petalgate keys` prints."""
        process = self.run([PETALGATE, "keys", *words, *flags(options)], env)
        assert process.wait() == 0, process.log
        return process.log.strip()

    def _client(self, url, process, options):
        gateway = Gateway(url, process, options.get("api_key"))
        # Where `up` keeps the secret that it makes.
        gateway.secret_file = self.folder / "data/cluster-secret"
        self.callback(gateway.http.close)
        return gateway


def multiaddr(node):
    return node.wait_for_log(r"--peer (\S+)\n")[1]
