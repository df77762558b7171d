"""What a step asks of a span of blocks, and what it gets back. `node.proto` describes each field."""

import enum
from typing import NamedTuple


class Row(NamedTuple):
    """One sequence's part of a step: `length` new tokens from position `start`."""

    sequence: int
    start: int
    length: int
    # How many of its last tokens' hidden states come back.
    outputs: int
    # The sequence whose cached prefix it forks.
    parent: int | None = None
    # The length to allocate KV pages for, so that a prompt's later chunks have room. Tokens past it are a draft.
    reserve: int = 0
    arrived: float = 0.0
    # Not sent to nodes: the most tokens that the sequence can reach, for a hop that reserves its cache.
    limit: int = 0


class Outcome(enum.IntEnum):
    DONE = 1
    # The tokens before `start` are not in the KV cache, or it has no snapshot there.
    MISS = 2
    # The KV cache has no room.
    FULL = 3
    # Not sent by nodes: the row came back as NaN from a node that is otherwise healthy.
    BROKEN = 4


class Answer(NamedTuple):
    outcome: Outcome
    cached: int
