import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from petalgate_common.block_ranges import format_ranges, uncovered_ranges

BLOCKS = st.integers(0, 12)


@pytest.mark.parametrize(
    ("covered", "expected"),
    [
        ([], "0:8"),
        ([(0, 8)], ""),
        ([(4, 6), (1, 2)], "0:1, 2:4, 6:8"),
        ([(0, 6), (1, 2)], "6:8"),
        ([(0, 4), (10, 12)], "4:8"),
    ],
)
def test_uncovered_ranges_are_written_as_the_blocks_option_takes_them(covered, expected):
    assert format_ranges(uncovered_ranges(covered, 8)) == expected


@given(st.lists(st.tuples(BLOCKS, BLOCKS).filter(lambda span: span[0] < span[1])), BLOCKS, BLOCKS)
def test_each_uncovered_block_is_in_one_range_and_no_two_ranges_touch(covered, start, end):
    gaps = uncovered_ranges(iter(covered), end, start)
    held = {block for span in covered for block in range(*span)}
    assert [block for gap in gaps for block in range(*gap)] == sorted(set(range(start, end)) - held)
    assert all(a < b for a, b in itertools.pairwise(itertools.chain(*gaps)))
