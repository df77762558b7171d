"""A real node with a fault in its arithmetic: `python faulty_node.py node ...`, as `petalgate node ...`.

The file named by FAULT_FILE says which, one to a line, and is read at every step: `nan`, `shape`, `hang`,
`overflow TOKENS` (the last row of a step that long), `pause SECONDS` or `slower FACTOR`.
LINK_DELAY holds back all that it sends by that many seconds. With SKIP_PROOF it takes any hello and proves nothing
in its welcome, like a stranger whom the DHT has let in.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

from petalgate_proto.process import SETTINGS_VARIABLE


def add_fault():
    from petalgate_worker.model.runner import ModelRunner
    from petalgate_worker.swarm.membership import Membership
    from petalgate_worker.swarm.wire import Wire

    if "SKIP_PROOF" in os.environ:
        prove, check = Membership.prove, Membership.check
        Membership.prove = lambda self, purpose, peer: prove(self, purpose, peer) if purpose == "dht" else b""
        Membership.check = lambda self, purpose, *args: (
            check(self, purpose, *args) if purpose == "dht" else None
        )
    if delay := float(os.environ.get("LINK_DELAY", "0")):
        send = Wire.send
        Wire.send = lambda *args: asyncio.get_running_loop().call_later(delay, send, *args)
    forward, path = ModelRunner._forward, Path(os.environ.get("FAULT_FILE", "no-fault"))

    def faulty(self, hidden, *args):
        started = time.perf_counter()
        hidden = forward(self, hidden, *args)
        try:
            faults = path.read_text().splitlines()
        except FileNotFoundError:
            faults = []
        for fault in faults:
            match fault.split():
                case ["nan"]:
                    return hidden * float("nan")
                case ["overflow", tokens] if len(hidden) >= int(tokens):
                    hidden[-1] = float("inf")
                case ["shape"]:
                    return hidden[:, 1:]
                case ["hang"]:
                    while path.exists():
                        time.sleep(0.05)
                case ["pause", seconds] if len(hidden) > 1:
                    time.sleep(float(seconds))
                case ["slower", factor]:
                    time.sleep((float(factor) - 1) * (time.perf_counter() - started))
        return hidden

    ModelRunner._forward = faulty


if SETTINGS_VARIABLE in os.environ:
    from petalgate_worker import __main__ as role

    role.set_environment()
    add_fault()
    role.main()
else:
    from petalgate import cli
    from petalgate.launch import roles

    roles.role_command = lambda name: [sys.executable, "-u", __file__, name]
    cli.main()
