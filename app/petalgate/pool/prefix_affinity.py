"""Remembers which worker was last sent each prefix, since that one is likely to have it cached."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Sequence

# The lengths of the prefixes that are remembered: closely spaced at first, and then widely.
_LENGTHS = (*range(32, 2048, 32), *range(2048, 2**20, 1024))
_MAX_PREFIXES = 2**16


def prefix_keys(token_ids: Sequence[int], owner: str = "") -> list[int]:
    """A key for each of the prompt's prefixes of whole chunks, shortest first."""
    keys = [hash(owner)]
    for start, end in itertools.pairwise((0, *_LENGTHS[: bisect.bisect(_LENGTHS, len(token_ids))])):
        keys.append(hash((keys[-1], *token_ids[start:end])))
    return keys[1:]


class PrefixAffinity:
    """Forgets the least recently sent first. The dispatcher owns it."""

    def __init__(self) -> None:
        self._workers = OrderedDict[int, str]()

    def cached_tokens(self, keys: Sequence[int], address: str) -> int:
        prefixes = zip(keys, _LENGTHS, strict=False)
        return max((length for key, length in prefixes if self._workers.get(key) == address), default=0)

    def add(self, keys: Sequence[int], address: str) -> None:
        for key in keys:
            self._workers[key] = address
            self._workers.move_to_end(key)
        while len(self._workers) > _MAX_PREFIXES:
            self._workers.popitem(last=False)
