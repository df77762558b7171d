"""A real node or worker with hooks for tests: `python instrumented.py node ...`, as `petalgate node ...`.

Environment variables turn the hooks on:

- FAULT_FILE names a file of faults, one to a line, that is read at every step: `nan`, `shape`, `hang`,
  `overflow TOKENS` (the last row of a step that long), `pause SECONDS`, `fatal` (as a CUDA error after
  which every call fails), `memory` (once), `slower FACTOR` or `delay SECONDS` (every step).
- LINK_DELAY holds back all that the process sends by that many seconds.
- SKIP_PROOF makes a node take any hello and prove nothing in its welcome, like a stranger whom the DHT has let in.
- ALWAYS_DRAFT makes draft tokens cost nothing, so that no timing decides whether a worker drafts.
- REPORT_REWINDS prints a line whenever a sequence is cut back, which nothing else shows.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

from petalgate_common.process import SETTINGS_VARIABLE


def illegal_address():
    import torch

    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def add_fault():
    import torch

    from petalgate_worker.model.runner import ModelRunner
    from petalgate_worker.swarm.p2p.framing import FrameStream
    from petalgate_worker.swarm.p2p.membership import Membership

    if "SKIP_PROOF" in os.environ:
        prove, check = Membership.prove, Membership.check
        Membership.prove = lambda self, purpose, peer: prove(self, purpose, peer) if purpose == "dht" else b""
        Membership.check = lambda self, purpose, *args: (
            check(self, purpose, *args) if purpose == "dht" else None
        )
    if delay := float(os.environ.get("LINK_DELAY", "0")):
        send = FrameStream.send
        FrameStream.send = lambda *args: asyncio.get_running_loop().call_later(delay, send, *args)
    forward, path = ModelRunner._forward, Path(os.environ.get("FAULT_FILE", "no-fault"))

    def faulty(self, hidden, step, span):
        started = time.perf_counter()
        hidden = forward(self, hidden, step, span)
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
                case ["fatal"]:
                    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, illegal_address
                    illegal_address()
                case ["memory"] if step.rows[0].start:
                    path.unlink()
                    raise torch.OutOfMemoryError("CUDA out of memory")
                case ["shape"]:
                    return hidden[:, 1:]
                case ["hang"]:
                    while path.exists():
                        time.sleep(0.05)
                case ["pause", seconds] if len(hidden) > 1:
                    time.sleep(float(seconds))
                case ["delay", seconds]:
                    time.sleep(float(seconds))
                case ["slower", factor]:
                    time.sleep((float(factor) - 1) * (time.perf_counter() - started))
        return hidden

    ModelRunner._forward = faulty


def always_draft():
    from petalgate_worker.engine.speculative import speculator

    assert speculator._DRAFT_TOKEN_COST
    speculator._DRAFT_TOKEN_COST = 0


def report_rewinds():
    from petalgate_worker.model.runner import ModelRunner

    run, ends = ModelRunner.run, {}

    def reporting(self, inputs, span):
        for step in inputs:
            for row in step.rows:
                if row.start < ends.get((step.owner, row.sequence), 0):
                    print("rewound to", row.start, flush=True)
                ends[step.owner, row.sequence] = row.start + row.length
        return run(self, inputs, span)

    ModelRunner.run = reporting


if SETTINGS_VARIABLE in os.environ:
    from petalgate_worker import __main__ as role

    role.set_environment()
    add_fault()
    if "ALWAYS_DRAFT" in os.environ:
        always_draft()
    if "REPORT_REWINDS" in os.environ:
        report_rewinds()
    role.main()
else:
    from petalgate import cli
    from petalgate_common import roles

    roles.role_command = lambda name: [sys.executable, "-P", "-u", __file__, name]
    cli.main()
