"""A cache without tensors: a slot holds the token that was written to it, and a state all the tokens it has read."""

from collections import defaultdict

from petalgate_worker.model.kv_cache.manager import KVCacheManager
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, CacheLayout

# A unit of each pool takes one byte, so a capacity counts units.
LAYOUTS = {
    "full": CacheLayout(),
    "window": CacheLayout(1, 1, 0, window=20),
    "recurrent": CacheLayout(1, 0, 1),
    "both": CacheLayout(1, 1, 1, window=20),
}


class SimulatedCache:
    def __init__(self, capacity, layout):
        self.manager, self.layout = KVCacheManager(capacity, layout), layout
        self.pools = [defaultdict(lambda: [None] * PAGE_TOKENS) for _ in range(3)]

    def run(self, rows, chunks, span=range(1)):
        """Takes (owner, row) pairs. Gives the answers, and for each row that ran all the tokens of its sequence."""
        admission = self.manager.admit(rows, span)
        for pool, pairs in zip(self.pools, admission.copies_by_pool, strict=True):
            pool.update({target: list(pool[source]) for source, target in pairs})
        # As in a layer, all rows write before any reads.
        for index in admission.pages:
            self._write(admission, index, rows[index][1], chunks[index])
        contexts = [None] * len(rows)
        for index in admission.pages:
            contexts[index] = self._read(admission, index, rows[index][1])
        return admission.answers, contexts

    def _write(self, admission, index, row, chunk):
        pages, windows, states = self.pools
        if self.layout.state_bytes and not row.start:
            states[admission.states[index].slot] = []
        for position, token in enumerate(chunk, row.start):
            page, offset = divmod(position, PAGE_TOKENS)
            pages[admission.pages[index][page]][offset] = token
            if table := admission.window_pages.get(index):
                windows[table.pages[page - table.first]][offset] = token
            if slots := admission.states.get(index):
                states[slots.slot].append(token)
                if position + 1 in slots.saved:
                    states[slots.saved[position + 1]] = list(states[slots.slot])

    def _read(self, admission, index, row):
        pages, windows, states = self.pools
        context = [token for page in admission.pages[index] for token in pages[page]][
            : row.start + row.length
        ]
        if table := admission.window_pages.get(index):
            seen = [None] * table.first * PAGE_TOKENS + [
                token for page in table.pages for token in windows[page]
            ]
            first = max(row.start + 1 - self.layout.window, 0)
            assert seen[first : len(context)] == context[first:], "a window holds other tokens"
        if slots := admission.states.get(index):
            assert states[slots.slot] == context, "a state has read other tokens"
        return context
