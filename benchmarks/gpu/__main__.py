"""Runs `doctor`, the kernels' tests and each benchmark in a process of its own, and writes results as they come."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.summary import summary
from petalgate_common.process import SETTINGS_VARIABLE

# Eight minutes, less the time to start and to end.
_TOTAL_SECONDS = 470
_CHECK_SECONDS = 170
# In the order of their worth, with the most seconds for each.
_BENCHMARKS = {"limits": 30, "dense": 110, "packed": 80, "spans": 70, "transformers": 70}
# Triton's interpreter gets this many times as long for everything.
_CPU_SLOWDOWN = 10
# On a CPU all the tests would take too long, and `make test-kernels` runs them.
_CPU_TESTS = "test_a_padded_step or test_a_seed"


class _Stage(NamedTuple):
    name: str
    process: subprocess.Popen[bytes]
    started: float


class _Report:
    def __init__(self, folder: Path, slowdown: int) -> None:
        self.folder, self.outcomes = folder, dict[str, str]()
        self._slowdown, self._deadline = slowdown, time.monotonic() + slowdown * _TOTAL_SECONDS
        self._running: list[_Stage] = []
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("results.jsonl", "benchmarks.log", "doctor.txt", "tests.log", "profile.txt"):
            (folder / name).write_text("")

    def start(self, name: str, log: str, *arguments: object, **variables: str) -> None:
        with (self.folder / log).open("a") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *map(str, arguments)],
                stdout=file,
                stderr=file,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._running.append(_Stage(name, process, time.monotonic()))

    def finish(self, seconds: float) -> None:
        """Waits for the stages that run, and stops those that take longer."""
        for name, process, started in self._running:
            try:
                deadline = min(started + self._slowdown * seconds, self._deadline)
                code = process.wait(max(deadline - time.monotonic(), 0))
                outcome = f"FAILED with exit code {code}" if code else "passed"
            except subprocess.TimeoutExpired:
                outcome = "FAILED: out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            self.outcomes[name] = f"{outcome}, by {time.monotonic() - started:.0f} s"
            print(f"{name}: {self.outcomes[name]}", flush=True)
            (self.folder / "report.md").write_text(summary(self.folder / "results.jsonl", self.outcomes))
        self._running.clear()


def main() -> int:
    stages = ["doctor", "tests", *_BENCHMARKS]
    parser = argparse.ArgumentParser(prog='make gpu-report ARGS="..."', description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("benchmarks/results/gpu"), help="folder for the results"
    )
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="cpu takes a tiny shape")
    parser.add_argument(
        "--blocks", type=int, default=32, help="of the model's 32; give a card under 48 GB fewer"
    )
    parser.add_argument("--only", action="append", choices=stages, help="run this stage; repeat for more")
    options = parser.parse_args()
    wanted, on_cpu, factor = options.only or stages, options.device == "cpu", 3 if options.only else 1
    report = _Report(options.out, _CPU_SLOWDOWN if on_cpu else 1)
    os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    if on_cpu:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    # These two time nothing, so they share the card.
    if "doctor" in wanted:
        settings = {SETTINGS_VARIABLE: json.dumps({"device": options.device})}
        report.start("doctor", "doctor.txt", "petalgate_worker", "doctor", **settings)
    if "tests" in wanted:
        chosen = ("-k", _CPU_TESTS) if on_cpu else ("-m", "not slow", "-n", min(os.cpu_count() or 1, 12))
        report.start("tests", "tests.log", "pytest", "tests/kernels", "-v", "--tb=short", *chosen)
    report.finish(_CHECK_SECONDS * factor)
    for name in filter(wanted.__contains__, _BENCHMARKS):
        report.start(
            name, "benchmarks.log", "benchmarks.gpu.stages", name, options.device, options.blocks, options.out
        )
        report.finish(_BENCHMARKS[name] * factor)
    print(f"\n{(options.out / 'report.md').read_text()}\nThe logs and the profile are in {options.out}")
    return any("FAILED" in outcome for outcome in report.outcomes.values())


sys.exit(main())
