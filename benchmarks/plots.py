"""`python -m benchmarks.plots`: draws the last results of `make bench` for the docs."""

import json

import matplotlib
from matplotlib.figure import Figure

from benchmarks.report import RESULTS, Row
from tests.support.processes import ROOT

_OURS, _PEER, _MISSED = "#2b7a78", "#9aa5b1", "#c2553a"


def _rows(*names: str) -> list[Row]:
    return [Row(**row) for name in names for row in json.loads((RESULTS / f"{name}.json").read_text())]


def throughput() -> Figure:
    figure = Figure(figsize=(9, 2.2), layout="constrained")
    rows = [row for row in _rows("throughput") if "speculation" not in row.peer_name]
    for axes, measure in zip(figure.subplots(1, 2), dict.fromkeys(row.measure for row in rows), strict=True):
        own = [row for row in rows if row.measure == measure]
        rates = {"Petalgate, 2 nodes": own[0].ours, **{row.peer_name: row.peer for row in own}}
        axes.bar_label(axes.barh(list(rates), list(rates.values()), color=[_OURS, _PEER, _PEER]), fmt=" %.0f")
        axes.set(title=measure, xticks=[], frame_on=False)
        axes.invert_yaxis()
    return figure


def targets() -> Figure:
    """How many times better than its target each figure is."""
    margins = {}
    for row in _rows("throughput", "quantized", "long-prompts", "slow-link", "gateway", "growth"):
        if row.peer and (row.at_least or row.at_most):
            ratio = row.ours / row.peer
            margins[f"{row.measure} / {row.peer_name}"] = (
                ratio / row.at_least if row.at_least else row.at_most / ratio
            )
    figure = Figure(figsize=(9, 0.28 * len(margins) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = [_OURS if margin >= 1 else _MISSED for margin in margins.values()]
    axes.barh(list(margins), [margin - 1 for margin in margins.values()], left=1, color=colours)
    axes.set(xscale="log", xlabel="times better than the target", frame_on=False)
    axes.set_xticks([0.25, 0.5, 1, 2, 4], ["¼", "½", "1", "2", "4"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"font.size": 9, "ytick.left": False})
    for draw in (throughput, targets):
        draw().savefig(ROOT / f"docs/{draw.__name__}.png", dpi=110, metadata={"Software": None})
