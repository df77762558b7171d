"""What a step asks of a span of blocks, and what it gets back. `node.proto` describes each field."""

import enum
from typing import NamedTuple


class Row(NamedTuple):
    sequence: int
    start: int
    length: int
    outputs: int
    parent: int | None = None
    reserve: int = 0
    arrived: float = 0.0
    # Never on the wire: the most tokens that the sequence can come to, for a hop that sets room aside.
    limit: int = 0


class Outcome(enum.IntEnum):
    DONE = 1
    MISS = 2
    FULL = 3
    # Never on the wire: the row came back as NaN from a node that is otherwise sound.
    BROKEN = 4


class Answer(NamedTuple):
    outcome: Outcome
    cached: int
