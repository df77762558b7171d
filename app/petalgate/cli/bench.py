"""The `bench` commands. Each imports its work when it runs, so that `--help` needs no extra."""

import contextlib
import signal
from collections.abc import Iterator

from petalgate.bench.settings import PlotSettings, ServeSettings, TransportSettings
from petalgate.cli.options import CommandTable
from petalgate_common.errors import StartupError

_EXTRA_MODULES = {"aiohttp", "matplotlib", "psutil", "pynvml", "rich", "tensorboard"}


def _serve(settings: ServeSettings) -> None:
    """Measure an OpenAI-compatible server's throughput and latency over a sweep of concurrency.

    \b
    Example: petalgate bench serve --concurrency 1,4,16 --output run.json --plot run.png
    """
    with _benchmark_context():
        from petalgate.bench.serve.sweep import serve

        serve(settings)


def _plot(settings: PlotSettings) -> None:
    """Draw saved results of `bench serve` on one plot.

    \b
    Example: petalgate bench plot --compare a.json --compare b.json --plot both.png
    """
    with _benchmark_context():
        from petalgate.bench.serve.plot import check_plot_path, draw
        from petalgate.bench.serve.results import read_result

        check_plot_path(settings.plot)
        draw([read_result(path) for path in settings.compare], settings.plot)


def _transport(settings: TransportSettings) -> None:
    """Measure streaming with no model, over gRPC alone and through the whole gateway.

    \b
    Example: petalgate bench transport --socket-type local_tcp --batch-size 100
    """
    with _benchmark_context():
        from petalgate.bench.transport.measure import transport

        transport(settings)


@contextlib.contextmanager
def _benchmark_context() -> Iterator[None]:
    # SIGTERM unwinds as Ctrl-C does, which stops the child processes in order.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except ModuleNotFoundError as error:
        if (module := (error.name or "").partition(".")[0]) not in _EXTRA_MODULES:
            raise
        raise StartupError(f"this command needs {module}: pip install '.[bench]'") from error


BENCH_COMMANDS: CommandTable = {
    "serve": (ServeSettings, _serve),
    "plot": (PlotSettings, _plot),
    "transport": (TransportSettings, _transport),
}
