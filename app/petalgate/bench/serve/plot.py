"""Throughput and latency against concurrency, a colour for each result."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from petalgate.bench.output import check_writable, writing
from petalgate.bench.serve.results import SweepResult
from petalgate_common.errors import StartupError

_LATENCIES = {"first_token_ms": "Time to first token", "between_tokens_ms": "Time between tokens"}
_LINES = {"p50": "o-", "p99": ".--"}


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot: {path} must end in .png, .svg or .pdf")
    check_writable(path)


def draw(results: Sequence[SweepResult], path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    throughput, *latencies = panels = [figure.add_subplot(1, 3, place) for place in (1, 2, 3)]
    throughput.set(title="Throughput", ylabel="output tokens/s")
    labels = []
    for index, result in enumerate(results):
        levels = sorted(result.levels, key=lambda level: level.concurrency)
        clients = [level.concurrency for level in levels]
        throughput.plot(clients, [level.tokens_per_second for level in levels], "o-", color=f"C{index}")
        errors = sum(level.errors for level in levels)
        # A pair of dollar signs would start a formula.
        labels.append(result.label.replace("$", r"\$") + (f" ({errors} failed)" if errors else ""))
        for panel, (key, title) in zip(latencies, _LATENCIES.items(), strict=True):
            panel.set(title=title, ylabel="ms (solid: p50, dashed: p99)")
            for percentile, style in _LINES.items():
                times = [getattr(getattr(level, key), percentile, math.nan) for level in levels]
                panel.plot(clients, times, style, color=f"C{index}")
    ticks = sorted({level.concurrency for result in results for level in result.levels})
    for panel in panels:
        panel.set_xscale("log", base=2)
        panel.set_xticks(ticks, [str(tick) for tick in ticks])
        panel.minorticks_off()
        panel.set_xlabel("concurrent requests")
        panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
        panel.grid(alpha=0.3)
    figure.legend(throughput.get_lines(), labels, loc="outside lower center", ncols=3, frameon=False)
    with writing(path):
        figure.savefig(path, dpi=120)
