"""Functions of the launcher that today's code does without."""

from collections.abc import Sequence
from typing import TypeVar

from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.config.settings import Settings

_S = TypeVar("_S", bound=Settings)


def derive(kind: type[_S], *sources: Settings, **own: object) -> _S:
    return kind.merge(*sources, **own)


def find_gaps(spans: Sequence[tuple[int, int]], num_blocks: int) -> list[tuple[int, int]]:
    return uncovered_ranges(spans, num_blocks)
