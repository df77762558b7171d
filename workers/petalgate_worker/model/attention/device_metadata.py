"""A step's metadata as the GPU kernels read it: a few int32 arrays, which go to the device in one copy."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from petalgate_worker.model.kv_cache.allocation import StateSlots, WindowPages
from petalgate_worker.model.kv_cache.manager import Admission
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS
from petalgate_worker.model.rows import Row

# Each token of a row up to this long is attended alone, with its context split. That covers a token and its draft.
SHORT_ROW_TOKENS = 16
# A longer row is cut into tiles of this many tokens.
PREFILL_TILE_TOKENS = 128

_Array = TypeVar("_Array")
_Ints = NDArray[np.int32]


class DeviceMetadata(NamedTuple, Generic[_Array]):
    """Padding has a slot of -1 or a length of 0, and so neither reads nor writes the cache."""

    # Of each token. These alone are int64, as transformers has them.
    positions: _Array
    # Where each token's key and value go, among those of full attention and among those of the window layers.
    slots: _Array
    window_slots: _Array
    # Rows of (first token, tokens, first position, index in `pages` of the sequence's page 0).
    decode_tiles: _Array
    window_decode_tiles: _Array
    prefill_tiles: _Array
    window_prefill_tiles: _Array
    # See triton_src/recurrent.py.
    state_rows: _Array
    saved_states: _Array
    # All the page tables, one after another. It is last, since only its size differs among steps of one padding.
    pages: _Array


HostMetadata = DeviceMetadata[NDArray[np.int32 | np.int64]]


class PageArrays:
    """Turns page tables into arrays. Most are the very lists of a recent step, which are not read again."""

    def __init__(self) -> None:
        # By a list's id. The entry keeps the list alive, so that no other can get its id.
        self._recent: dict[int, tuple[list[int], _Ints]] = {}
        self._older: dict[int, tuple[list[int], _Ints]] = {}
        self._steps = 0

    def convert(self, tables: Sequence[list[int]]) -> list[_Ints]:
        """A list must not change once it has been shown here."""
        self._steps += 1
        # A table that lasts a page's tokens is used at least this often, however many steps are in flight.
        if not self._steps % PAGE_TOKENS:
            self._older, self._recent = self._recent, {}
        for table in tables:
            if id(table) not in self._recent:
                self._recent[id(table)] = self._older.get(id(table)) or (
                    table,
                    np.array(table, dtype=np.int32),
                )
        return [self._recent[id(table)][1] for table in tables]


def describe_admitted(
    rows: Sequence[Row], admission: Admission, arrays: PageArrays | None = None, padded: int = 0
) -> HostMetadata:
    pages = (arrays or PageArrays()).convert(list(admission.pages.values()))
    return describe_step(
        rows, pages, [*admission.window_pages.values()], [*admission.states.values()], padded
    )


def describe_step(
    rows: Sequence[Row],
    pages: Sequence[Sequence[int] | _Ints],
    windows: Sequence[WindowPages] = (),
    states: Sequence[StateSlots] = (),
    padded: int = 0,
) -> HostMetadata:
    """With `padded`, all rows are short, and each array but the last has that many entries."""
    starts, lengths = np.array([(row.start, row.length) for row in rows], dtype=np.int32).reshape(-1, 2).T
    offsets, owners = lengths.cumsum() - lengths, np.arange(len(rows)).repeat(lengths)
    tokens = np.arange(len(owners))
    places = tokens - offsets[owners]
    positions, short = starts[owners] + places, lengths[owners] <= SHORT_ROW_TOKENS
    tile_lengths = np.where(short, 1, np.minimum(lengths[owners] - places, PREFILL_TILE_TOKENS))
    tables = [np.asarray(table, dtype=np.int32) for table in (*pages, *(each.pages for each in windows))]
    flat = np.concatenate([*tables, np.zeros(1, np.int32)])
    origins = np.cumsum([0, *map(len, tables)])[:-1]

    def pad(array: NDArray[np.integer], value: int = 0) -> _Ints:
        result = np.full((padded or len(array), *array.shape[1:]), value, dtype=np.int32)
        result[: len(array)] = array
        return result

    def locate(page_zero: NDArray[np.integer]) -> tuple[_Ints, _Ints, _Ints]:
        slots = flat[page_zero[owners] + positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        tiles = np.stack((tokens, tile_lengths, positions, page_zero[owners]), 1).astype(np.int32)
        return pad(slots, -1), pad(tiles[short]), tiles[~short & (places % PREFILL_TILE_TOKENS == 0)]

    full = locate(origins[: len(rows)])
    windowed = locate(origins[len(rows) :] - [each.first for each in windows]) if windows else full
    state_rows, saved = np.zeros((len(states), 4), np.int32), np.full(len(tokens), -1)
    for index, (row, own) in enumerate(zip(rows, states, strict=False)):
        state_rows[index, :3] = offsets[index], row.length, own.slot
        for position, slot in (*own.saved.items(), (row.start + row.length, own.slot)):
            saved[offsets[index] + position - row.start - 1] = slot
    by_pool = (array for pair in zip(full, windowed, strict=True) for array in pair)
    return DeviceMetadata._make(
        (pad(positions).astype(np.int64), *by_pool, pad(state_rows), pad(saved, -1), flat)
    )
