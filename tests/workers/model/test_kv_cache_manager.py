"""The KV accounting, against a model in which every slot holds the token that was written to it."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from petalgate_worker.model.kv_cache.manager import PAGE_TOKENS, KVCacheManager
from petalgate_worker.model.rows import Outcome, Row

CAPACITY = 10
SPAN = range(2)
keys = st.tuples(st.integers(0, 1), st.integers(0, 3))


class Pages(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.table = KVCacheManager(CAPACITY)
        self.memory = [[None] * PAGE_TOKENS for _ in range(CAPACITY)]
        self.contents = {}
        self.fresh = itertools.count()

    @property
    def entries(self):
        return self.table._entries | self.table._parked

    def read(self, key):
        entry = self.entries[key]
        return [token for page in entry.pages for token in self.memory[page]][: entry.length]

    @rule(data=st.data(), chosen=st.lists(keys, min_size=1, max_size=4, unique=True))
    def step(self, data, chosen):
        rows, sources = [], []
        for owner, sequence in chosen:
            parent = data.draw(st.none() | st.integers(0, 3))
            source = self.contents.get((owner, sequence if parent is None else parent), [])
            start = data.draw(st.just(len(source)) | st.integers(0, len(source) + 1))
            length, reserve = data.draw(st.sampled_from([1, 5, 20, 50])), data.draw(st.sampled_from([0, 70]))
            rows.append(
                (owner, Row(sequence, start, length, 1, parent, reserve, arrived=sequence + owner / 2))
            )
            sources.append(source)
        parked = set(self.table._parked)
        admission = self.table.admit(rows, SPAN)

        for target, page in [(target, list(self.memory[source])) for source, target in admission.copies]:
            self.memory[target] = page
        for index, (owner, row) in enumerate(rows):
            answer = admission.answers[index]
            if answer.outcome is Outcome.DONE:
                assert row.start <= len(sources[index])
                new = [next(self.fresh) for _ in range(row.length)]
                for position, token in enumerate(new, row.start):
                    self.memory[admission.pages[index][position // PAGE_TOKENS]][position % PAGE_TOKENS] = (
                        token
                    )
                self.contents[owner, row.sequence] = sources[index][: row.start] + new
            elif answer.outcome is Outcome.MISS:
                assert answer.cached < row.start
            elif (owner, row.sequence) == (0, 0):
                assert row.start + row.length > CAPACITY * PAGE_TOKENS, "the oldest sequence starved"
        oldest = min(row.arrived for _, row in rows)
        for owner, sequence in self.contents.keys() - self.entries.keys():
            assert (owner, sequence) in parked or sequence + owner / 2 >= oldest, (
                "an older sequence was dropped for a younger"
            )
            del self.contents[owner, sequence]

    @rule(key=keys)
    def release(self, key):
        self.table.release(key[0], [key[1]])
        self.contents.pop(key, None)

    @rule(key=keys)
    def park(self, key):
        self.table.park(key[0], [key[1]])

    @rule(owner=st.integers(0, 1))
    def close_stream(self, owner):
        self.table.release(owner)
        self.contents = {key: tokens for key, tokens in self.contents.items() if key[0] != owner}

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        assert {key: self.read(key) for key in self.entries} == self.contents

    @invariant()
    def every_page_is_used_or_free_once(self):
        held = {page for entry in self.entries.values() for page in entry.pages}
        assert (
            len({page for entry in self.table._entries.values() for page in entry.pages})
            == self.table.used_pages
        )
        assert sorted([*held, *self.table._free]) == list(range(self.table._next_page))
        assert self.table._next_page <= CAPACITY

    def teardown(self):
        self.table.release(0)
        self.table.release(1)
        assert self.table.extent_pages == 0


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=100, stateful_step_count=25)


def test_a_sequence_belongs_to_the_blocks_that_it_ran_on():
    table = KVCacheManager(4)
    table.admit([(0, Row(1, 0, 5, 1))], range(2))
    assert table.admit([(0, Row(1, 5, 1, 1))], range(1)).answers == [(Outcome.MISS, 0)]


def test_parked_sequences_go_least_recently_used_first_and_before_any_running_one():
    table = KVCacheManager(4)
    table.admit([(0, Row(sequence, 0, 16, 1, arrived=sequence)) for sequence in (1, 2, 9)], SPAN)
    table.park(0, [1, 2])
    table.admit([(0, Row(3, 16, 1, 1, parent=1, arrived=3))], SPAN)
    table.admit([(0, Row(4, 0, 1, 1, arrived=4))], SPAN)
    assert ([key[1] for key in table._parked], table.active()[0]) == ([1], 3)
