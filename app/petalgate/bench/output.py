"""A benchmark's log, progress bar and result files. Only results use standard output."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from petalgate_common.errors import StartupError

_STANDARD_OUTPUT = Path("-")


def log_line(line: str, name: str = "bench") -> None:
    # One write, since the children's logs come from threads. A live progress bar reroutes sys.stderr.
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{name:<10}| {line}\n")


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def check_writable(path: Path | None) -> None:
    """Called before the run, so that a wrong path does not cost its results."""
    if path is None or path == _STANDARD_OUTPUT:
        return
    with writing(path):
        if path.is_dir():
            raise StartupError(f"cannot write {path}: it is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise StartupError(f"cannot write {path}: permission denied")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror or error}") from error


def write_results(table: Table, json_text: str, output: Path | None) -> None:
    console = Console(stderr=output == _STANDARD_OUTPUT, markup=False)
    if not console.is_terminal:
        # Else Rich cuts figures short to fit 80 columns.
        console.width = 200
    console.print(table)
    if output == _STANDARD_OUTPUT:
        print(json_text, flush=True)
    elif output:
        with writing(output):
            output.write_text(json_text + "\n", encoding="utf-8")
