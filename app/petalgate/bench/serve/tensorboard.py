"""One run's TensorBoard events, and the server that shows them."""

import contextlib
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]
from tensorboard.summary.writer.event_file_writer import EventFileWriter  # type: ignore[import-untyped]

from petalgate.bench.child import ManagedProcess
from petalgate.bench.output import writing
from petalgate.bench.resource_usage import ResourceMonitor
from petalgate.bench.serve.results import LevelResult
from petalgate_common.errors import StartupError

_SAMPLE_SECONDS = 1


class TensorBoardWriter:
    """Owns one run's event file and, while `watching`, the thread that samples the server."""

    def __init__(self, logdir: Path, label: str | None) -> None:
        name = re.sub(r"[^\w.-]+", "-", label or "run")[:100]
        self.folder = logdir.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._writer = EventFileWriter(str(self.folder), flush_secs=2)

    def close(self) -> None:
        self._writer.close()

    def add_level(self, level: LevelResult) -> None:
        """The step is the level's concurrency."""
        figures = {"tokens_per_second": level.tokens_per_second, "errors": level.errors}
        for name in ("first_token_ms", "between_tokens_ms"):
            figures |= {f"{name}_{percentile}": ms for percentile, ms in getattr(level, name) or ()}
        self._add({f"results/{name}": value for name, value in figures.items()}, level.concurrency)

    @contextlib.contextmanager
    def watching(self, server: ManagedProcess) -> Iterator[None]:
        """The step is the seconds since the server was started."""
        monitor, started, ended = ResourceMonitor(), time.monotonic(), threading.Event()

        def watch() -> None:
            last = False
            while not last:
                last = ended.wait(_SAMPLE_SECONDS)
                self._add(monitor.sample(server.tree()), round(time.monotonic() - started))

        # A thread, so that listing processes delays no timestamp on the event loop for long.
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join(5)

    def _add(self, figures: Mapping[str, float], step: int) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=step)
        for tag, value in figures.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)


@contextlib.contextmanager
def tensorboard_server(logdir: Path, port: int) -> Iterator[ManagedProcess]:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise StartupError(f"--tensorboard-port: cannot listen on port {port}; choose another") from error
    command = [sys.executable, "-P", "-m", "tensorboard.main", f"--logdir={logdir.absolute()}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
    with ManagedProcess("tensorboard", command, quiet=True) as child:
        child.wait_for_word_after(" at http://")
        yield child
