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
        self.manager = KVCacheManager(CAPACITY)
        self.memory = [[None] * PAGE_TOKENS for _ in range(CAPACITY)]
        self.contents = {}
        self.fresh = itertools.count()

    @property
    def entries(self):
        return self.manager._running | self.manager._evictable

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
        evictable = set(self.manager._evictable)
        admission = self.manager.admit(rows, SPAN)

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
            assert (owner, sequence) in evictable or sequence + owner / 2 >= oldest, (
                "an older sequence was dropped for a younger"
            )
            del self.contents[owner, sequence]

    @rule(key=keys)
    def release(self, key):
        self.manager.release(key[0], [key[1]])
        self.contents.pop(key, None)

    @rule(key=keys)
    def mark_evictable(self, key):
        self.manager.mark_evictable(key[0], [key[1]])

    @rule(owner=st.integers(0, 1))
    def close_stream(self, owner):
        self.manager.release(owner)
        self.contents = {key: tokens for key, tokens in self.contents.items() if key[0] != owner}

    @invariant()
    def every_sequence_reads_its_own_tokens(self):
        assert {key: self.read(key) for key in self.entries} == self.contents

    @invariant()
    def every_page_is_used_or_free_once(self):
        held = {page for entry in self.entries.values() for page in entry.pages}
        assert (
            len({page for entry in self.manager._running.values() for page in entry.pages})
            == self.manager.used_pages
        )
        pages = sorted([*held, *self.manager._free_pages])
        assert pages == list(range(len(pages)))
        assert len(pages) <= CAPACITY

    def teardown(self):
        self.manager.release(0)
        self.manager.release(1)
        assert self.manager.extent_pages == 0


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=100, stateful_step_count=25)


def test_a_sequence_belongs_to_the_blocks_that_it_ran_on():
    manager = KVCacheManager(4)
    manager.admit([(0, Row(1, 0, 5, 1))], range(2))
    assert manager.admit([(0, Row(1, 5, 1, 1))], range(1)).answers == [(Outcome.MISS, 0)]


def test_evictable_sequences_go_least_recently_used_first_and_before_any_running_one():
    manager = KVCacheManager(4)
    manager.admit([(0, Row(sequence, 0, 16, 1, arrived=sequence)) for sequence in (1, 2, 9)], SPAN)
    manager.mark_evictable(0, [1, 2])
    manager.admit([(0, Row(3, 16, 1, 1, parent=1, arrived=3))], SPAN)
    manager.admit([(0, Row(4, 0, 1, 1, arrived=4))], SPAN)
    assert ([key[1] for key in manager._evictable], manager.active()[0]) == ([1], 3)


def test_the_latest_arrival_is_preempted_first():
    manager = KVCacheManager(3)
    manager.admit([(0, Row(sequence, 0, 16, 1, arrived=sequence)) for sequence in (1, 2, 3)], SPAN)
    manager.admit([(0, Row(1, 16, 1, 1, arrived=1))], SPAN)
    assert {key[1] for key in manager._running} == {1, 2}


def test_a_sequence_that_is_admitted_to_a_step_is_not_preempted_in_it():
    manager = KVCacheManager(1)
    manager.admit([(0, Row(1, 0, 1, 1, arrived=9))], SPAN)
    admission = manager.admit([(0, Row(1, 1, 1, 1, arrived=1)), (0, Row(2, 0, 1, 1, arrived=2))], SPAN)
    assert [answer.outcome for answer in admission.answers] == [Outcome.DONE, Outcome.FULL]


def test_a_first_chunk_reserves_the_pages_of_its_whole_prompt():
    manager = KVCacheManager(4)
    manager.admit([(0, Row(1, 0, 1, 0, reserve=3 * PAGE_TOKENS))], SPAN)
    assert manager.used_pages == 3


def test_the_lowest_free_page_is_used_so_that_the_tensors_can_shrink():
    manager = KVCacheManager(4)
    manager.admit([(0, Row(1, 0, 4 * PAGE_TOKENS, 1))], SPAN)
    manager.release(0)
    manager.admit([(0, Row(2, 0, 1, 1))], SPAN)
    assert manager.extent_pages == 1
