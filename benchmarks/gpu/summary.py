"""The report's table: each figure beside the card's own limit, or beside its peer."""

import json
from collections.abc import Mapping
from pathlib import Path

# The measure, its figure, what that is divided by and that one's name, and the target.
_ROWS = (
    ("1 sequence", "dense_1", "dense_1_limit", "the bandwidth's limit", 0.7),
    ("many sequences", "dense_many", "dense_many_limit", "the bandwidth's limit", 0.6),
    ("prefill", "prefill", "prefill_limit", "the matrix rate's limit", 0.45),
    ("1 sequence, Q4_K", "packed_1", "dense_1", "unquantised", 1.7),
    ("1 sequence, two spans", "spans_1", "dense_1", "unsplit", 0.8),
    ("1 sequence", "dense_1", "transformers_1", "transformers", None),
    ("many sequences", "dense_many", "transformers_many", "transformers", None),
)


def summary(results: Path, outcomes: Mapping[str, str]) -> str:
    found = {
        key: value for line in results.read_text().splitlines() for key, value in json.loads(line).items()
    }
    lines = [f"# {found.get('card', 'GPU report')}", ""]
    if "bytes_per_second" in found:
        bandwidth, rate = found["bytes_per_second"], found["operations_per_second"]
        lines += [
            f"{found['setup']}. Measured: {bandwidth / 1e9:,.0f} GB/s and {rate / 1e12:,.2f} TFLOP/s.",
            "",
        ]
        for name in ("dense_1", "dense_many", "prefill"):
            if work := found.get(f"{name}_work"):
                found[f"{name}_limit"] = (rate if name == "prefill" else bandwidth) / work
    lines += ["| measure | tokens/s | beside | tokens/s | ratio | target |", "|---|---|---|---|---|---|"]
    for measure, ours, other, other_name, target in _ROWS:
        figures = [f"{found[key]:,.1f}" if key in found else "not measured" for key in (ours, other)]
        ratio = found[ours] / found[other] if ours in found and other in found else None
        goal = "" if target is None else f"{target}{', missed' if ratio and ratio < target else ''}"
        cells = measure, figures[0], other_name, figures[1], "" if ratio is None else f"{ratio:.3g}", goal
        lines.append(f"| {' | '.join(cells)} |")
    lines += ["", *(f"- {stage}: {outcome}" for stage, outcome in outcomes.items())]
    lines += [
        f"- {key}: {', '.join(names)}" for key, names in found.items() if key.endswith("left out") and names
    ]
    return "\n".join(lines) + "\n"
