"""Prints rows as a plain table, JSON or CSV, so that no name in them acts on a terminal or a spreadsheet."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

# Where a formula could begin. In many locales a spreadsheet also starts a new cell after a semicolon.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """The first row is the heading. No line is wrapped or cropped, and a cell of None shows as a dash."""
    # Imported here, since every command imports this module for its options.
    from rich.cells import cell_len

    cells = [["-" if cell is None else _visible(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print("  ".join(padded).rstrip())


def print_json(entries: Iterable[Mapping[str, object]]) -> None:
    print(json.dumps({"data": list(entries)}, indent=2))


def print_csv(rows: Iterable[Sequence[object]]) -> None:
    """An apostrophe goes before text that a spreadsheet would run."""
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        [_FORMULA.sub(r"\1'", _visible(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )


def _visible(text: str) -> str:
    return text if text.isprintable() else "".join(each if each.isprintable() else "\ufffd" for each in text)
