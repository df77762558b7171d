"""The `bench` commands. Each imports its work when it runs, so that `--help` needs no extra."""

import contextlib
import signal
from collections.abc import Callable, Iterator
from typing import Any

from petalgate.bench.settings import PlotSettings, ServeSettings, TransportSettings
from petalgate_proto.process import StartupError
from petalgate_proto.settings import Settings

_EXTRA_MODULES = {"aiohttp", "matplotlib", "psutil", "pynvml", "rich", "tensorboard"}


def _serve(settings: ServeSettings) -> None:
    """Measure an OpenAI-compatible server's throughput and latency over a sweep of concurrency.

    \b
    Example: petalgate bench serve --concurrency 1,4,16 --output run.json --plot run.png
    """
    with _running():
        from petalgate.bench.serve import serve

        serve(settings)


def _plot(settings: PlotSettings) -> None:
    """Draw saved results of `bench serve` on one plot.

    \b
    Example: petalgate bench plot --compare a.json --compare b.json --plot both.png
    """
    with _running():
        from petalgate.bench.plot import check_plot_path, draw
        from petalgate.bench.results import read_result

        check_plot_path(settings.plot)
        draw([read_result(path) for path in settings.compare], settings.plot)


def _transport(settings: TransportSettings) -> None:
    """Measure streaming with no model, over gRPC alone and through the whole gateway.

    \b
    Example: petalgate bench transport --socket-type local_tcp --batch-size 100
    """
    with _running():
        from petalgate.bench.transport import transport

        transport(settings)


@contextlib.contextmanager
def _running() -> Iterator[None]:
    # Each of these unwinds as Ctrl-C does, which stops the children in order.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _EXTRA_MODULES:
            raise
        raise StartupError(f"this command needs {module}: pip install '.[bench]'") from error


BENCH_COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "serve": (ServeSettings, _serve),
    "plot": (PlotSettings, _plot),
    "transport": (TransportSettings, _transport),
}
