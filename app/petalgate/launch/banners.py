"""What a launcher tells its user: how to join it, what it waits for, and that it is ready."""

import json
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from petalgate.cluster.heartbeat import HeartbeatSender
from petalgate.launch.gateway_status import GatewayStatus
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.block_ranges import format_ranges


def ready_banner(model: str | None, url: str, *, has_keys: bool) -> str:
    """Its example is a chat with `model`, if there is one."""
    ready = f"\nPetalgate is ready at {url}/v1 (console: {url}/, API docs: {url}/docs)."
    if model is None:
        return f"{ready} It has no chat model loaded; see `petalgate models`.\n"
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}], "stream": True})
    target = shlex.quote(f"{url}/v1/chat/completions")
    key = ' -H "Authorization: Bearer $KEY"' if has_keys else ""
    return (
        f"{ready} Try{', with your key in $KEY' if has_keys else ''}:\n\n"
        f"  curl -N {target}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )


def join_banner(url: str, secret: str) -> str:
    # A secret that starts with a dash would read as an option.
    words = [f"--secret={secret}"] if secret.startswith("-") else ["--secret", secret]
    output = os.fstat(sys.stdout.fileno())
    # systemd names the stream that goes to its journal, which other users may read.
    if os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}":
        words = ["--secret-file", "A_COPY_OF_THE_SECRET"]
    return f"\nTo add a machine, run this on it:\n\n  {shlex.join(['petalgate', 'join', url, *words])}\n"


def describe_blocks(spans: Sequence[tuple[int, int]]) -> str:
    return f"blocks {format_ranges(sorted(set(spans)))}" if spans else "no blocks"


def describe_missing(status: GatewayStatus) -> str | None:
    """What the cluster lacks in order to serve."""
    if any(worker.state == "ready" for worker in status.workers):
        return None
    gaps = [worker.missing_blocks for worker in status.workers if worker.state == "incomplete"]
    return describe_blocks(min(gaps, key=lambda spans: sum(b - a for a, b in spans))) if gaps else "a worker"


@dataclass
class ClusterProgress:
    """On the gateway's machine, logs what a model is waiting for, and prints each banner that it has when due."""

    heartbeat: HeartbeatSender
    log: LogMux
    join_banner: str
    ready_banner: str
    _missing: str | None = None
    # The model has been served.
    whole: bool = False

    def on_status(self, status: GatewayStatus | None, started: bool) -> bool:
        if status:
            self.heartbeat.send_if_changed()
        if not (status and self.heartbeat.complete):
            return True
        if self.join_banner:
            print(self.join_banner, flush=True)
            self.join_banner = ""
        # Without a worker, nothing shows whether our nodes have started.
        if started or not status.workers:
            missing = describe_missing(status)
            if not missing and not self.whole:
                self.whole = True
                if self.ready_banner:
                    print(self.ready_banner, flush=True)
            elif missing != self._missing:
                self.log.info(f"waiting for {missing}" if missing else "the model is whole again")
            self._missing = missing
        return True
