"""The progress bar of a download."""

import sys
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn


def with_progress(chunks: Iterable[bytes], done_bytes: int, total_bytes: int) -> Iterator[bytes]:
    """Passes the chunks on. Only a terminal gets the bar; a log has the caller's line about the download."""
    if not sys.stderr.isatty():
        yield from chunks
        return
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        bar = progress.add_task("", total=total_bytes, completed=done_bytes)
        for chunk in chunks:
            progress.advance(bar, len(chunk))
            yield chunk
