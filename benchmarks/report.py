"""Rounds, and the table of results."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROUNDS = 3
RESULTS = Path(__file__).with_name("results")


class Row(NamedTuple):
    measure: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    # Of the ratio, or of our figure where there is no peer.
    at_least: float | None = None
    at_most: float | None = None


def medians(contenders: dict[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The contenders take turns, so that a slow minute on the machine falls on all of them."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
            print(f"  {name}: {figures[name][-1]:.4g}", file=sys.stderr)
    return {name: statistics.median(values) for name, values in figures.items()}


def table(rows: list[Row]) -> str:
    lines = ["| measure | ours | peer | ratio | target | met |", "|---|---|---|---|---|---|"]
    for row in rows:
        figure = row.ours if row.peer is None else row.ours / row.peer
        peer, ratio = ("", "") if row.peer is None else (f"{row.peer_name} {row.peer:.4g}", f"{figure:.2f}")
        target = met = ""
        if row.at_least is not None:
            target, met = f"≥ {row.at_least:g}", "yes" if figure >= row.at_least else "no"
        if row.at_most is not None:
            target, met = f"≤ {row.at_most:g}", "yes" if figure <= row.at_most else "no"
        lines.append(f"| {row.measure} | {row.ours:.4g} | {peer} | {ratio} | {target} | {met} |")
    return "\n".join(lines)
