"""What the gateway's machine tells its user: how to join it, what it waits for, and that it is ready."""

import json
import os
import shlex
import sys

from petalgate.launch.crew import Status, name_blocks


def ready(model: str, url: str, *, keyed: bool) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}], "stream": True})
    target = shlex.quote(f"{url}/v1/chat/completions")
    key = ' -H "Authorization: Bearer $KEY"' if keyed else ""
    return (
        f"\nPetalgate is ready at {url}/v1 (console: {url}/, API docs: {url}/docs). "
        f"Try{', with your key in $KEY' if keyed else ''}:\n\n"
        f"  curl -N {target}{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )


def invitation(url: str, secret: str) -> str:
    # A secret that starts with a dash would read as an option.
    words = [f"--secret={secret}"] if secret.startswith("-") else ["--secret", secret]
    output = os.fstat(sys.stdout.fileno())
    # systemd names the stream that goes to its journal, which other users may read.
    if os.environ.get("JOURNAL_STREAM") == f"{output.st_dev}:{output.st_ino}":
        words = ["--secret-file", "A_COPY_OF_THE_SECRET"]
    return f"\nTo add a machine, run this on it:\n\n  {shlex.join(['petalgate', 'join', url, *words])}\n"


def awaited(status: Status) -> str | None:
    """What keeps the cluster from serving."""
    if any(worker.state == "ready" for worker in status.workers):
        return None
    gaps = [worker.missing_blocks for worker in status.workers if worker.state == "incomplete"]
    return name_blocks(min(gaps, key=lambda spans: sum(b - a for a, b in spans))) if gaps else "a worker"
