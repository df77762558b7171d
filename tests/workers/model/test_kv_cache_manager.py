"""The KV accounting, against a model in which every slot holds the token that was written to it."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from petalgate_worker.model.kv_cache.allocation import MAX_SNAPSHOTS, PROMPT_END_MARGIN, SNAPSHOT_INTERVAL
from petalgate_worker.model.kv_cache.manager import FRAGMENTATION, PAGE_TOKENS, KVCacheManager
from petalgate_worker.model.kv_cache.spec import CacheLayout
from petalgate_worker.model.rows import Outcome, Row
from tests.support.simulated_cache import LAYOUTS, SimulatedCache

SPAN = range(2)
keys = st.tuples(st.integers(0, 1), st.integers(0, 3))


class Pages(RuleBasedStateMachine):
    @initialize(layout=st.sampled_from(list(LAYOUTS.values())), capacity=st.sampled_from([10, 30]))
    def start(self, layout, capacity):
        self.cache = SimulatedCache(capacity, layout._replace(step_tokens=50))
        self.manager = self.cache.manager
        self.contents = {}
        self.fresh = itertools.count()

    @property
    def entries(self):
        return self.manager._running | self.manager._evictable

    @rule(data=st.data(), chosen=st.lists(keys, min_size=1, max_size=4, unique=True))
    def step(self, data, chosen):
        rows, sources = [], []
        for owner, sequence in chosen:
            parent = data.draw(st.none() | st.integers(0, 3))
            key = (owner, sequence if parent is None else parent)
            source, entry = self.contents.get(key, []), self.entries.get(key)
            kept = [len(source), *entry.snapshots, *entry.states] if entry else [0]
            start = data.draw(st.sampled_from(kept) | st.integers(0, len(source) + 1))
            length = data.draw(st.sampled_from([1, 5, 20, 50]))
            # None, the row's end, a longer prompt, or a draft.
            reserve = data.draw(st.sampled_from([0, start + length, 70, start + 1]))
            rows.append(
                (owner, Row(sequence, start, length, 1, parent, reserve, arrived=sequence + owner / 2))
            )
            sources.append(source)
        may_be_dropped = set(self.manager._evictable)
        chunks = [[next(self.fresh) for _ in range(row.length)] for _, row in rows]
        answers, contexts = self.cache.run(rows, chunks, SPAN)
        assert sum(self.manager.extents) <= (1 + FRAGMENTATION) * self.manager.capacity

        for (owner, row), answer, source, chunk, context in zip(
            rows, answers, sources, chunks, contexts, strict=True
        ):
            if answer.outcome is Outcome.DONE:
                assert row.start <= len(source)
                assert context == source[: row.start] + chunk
                self.contents[owner, row.sequence] = context
            elif answer.outcome is Outcome.MISS:
                assert answer.cached < row.start
                if row.parent in (None, row.sequence) and row.start < len(source):
                    assert (owner, row.sequence) not in self.entries, "tokens that were taken back remain"
                    may_be_dropped.add((owner, row.sequence))
            elif (owner, row.sequence) == (0, 0):
                longest = self.cache.layout.tokens_within(self.manager.capacity)
                assert max(row.start + row.length, row.reserve) > longest, "the oldest sequence starved"
        oldest = min(row.arrived for _, row in rows)
        for owner, sequence in self.contents.keys() - self.entries.keys():
            assert (owner, sequence) in may_be_dropped or sequence + owner / 2 >= oldest, (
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
    def every_sequence_keeps_its_own_tokens(self):
        assert self.entries.keys() == self.contents.keys()
        pages, windows, states = self.cache.pools
        for key, entry in self.entries.items():
            tokens = self.contents[key]
            assert [token for page in entry.pages for token in pages[page]][: entry.length] == tokens
            for index, page in entry.window_pages.items():
                own = tokens[index * PAGE_TOKENS :][:PAGE_TOKENS]
                assert windows[page][: len(own)] == own
            assert all(states[slot] == tokens[:position] for position, slot in entry.states.items())

    @invariant()
    def every_unit_is_used_or_free_once(self):
        running = used = 0
        for i, pool in enumerate(self.manager._pools):
            assert (
                Counter(unit for entry in self.entries.values() for unit in entry.units[i]) == pool.ref_counts
            )
            units = sorted([*pool.ref_counts, *pool._free])
            assert units == list(range(len(units)))
            running += len({unit for entry in self.manager._running.values() for unit in entry.units[i]})
            used += len(pool.ref_counts)
        assert running == self.manager.used_bytes
        assert used <= self.manager.capacity

    def teardown(self):
        if hasattr(self, "manager"):
            self.manager.release(0)
            self.manager.release(1)
            assert self.manager.extents == [0, 0, 0]


TestPages = Pages.TestCase
TestPages.settings = settings(max_examples=200, stateful_step_count=25)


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
    assert manager.used_bytes == 3


def test_the_lowest_free_page_is_used_so_that_the_tensors_can_shrink():
    manager = KVCacheManager(4)
    manager.admit([(0, Row(1, 0, 4 * PAGE_TOKENS, 1))], SPAN)
    manager.release(0)
    manager.admit([(0, Row(2, 0, 1, 1))], SPAN)
    assert manager.extents[0] == 1


def prefill(manager, sequence, length, **options):
    for start in range(0, length, 256):
        row = Row(sequence, start, min(256, length - start), 1, reserve=length, **options)
        assert manager.admit([(0, row)], SPAN).answers[0].outcome is Outcome.DONE


def decode(manager, sequence, start, end):
    for position in range(start, end):
        row = Row(sequence, position, 1, 1, reserve=position + 1)
        assert manager.admit([(0, row)], SPAN).answers[0].outcome is Outcome.DONE


def nearest(manager, sequence, position):
    (answer,) = manager.admit([(0, Row(99, position, 1, 1, sequence))], SPAN).answers
    manager.release(0, [99])
    return position if answer.outcome is Outcome.DONE else answer.cached


def test_a_window_layer_keeps_its_window_and_that_of_the_prompts_end():
    manager = KVCacheManager(10**6, CacheLayout(0, 1, 0, window=1024))
    prefill(manager, 1, 30_000)
    decode(manager, 1, 30_000, 30_020)
    assert manager.used_bytes <= 1024 // PAGE_TOKENS + 3
    decode(manager, 1, 30_020, 32_000)
    assert manager.used_bytes <= 2 * (1024 // PAGE_TOKENS + 2)
    found = [nearest(manager, 1, position) for position in (32_000, 31_000, 29_999, 20_000)]
    assert found == [32_000, 30_000 - PROMPT_END_MARGIN, 29_999, 0]


def test_a_recurrent_state_is_kept_at_intervals_and_at_the_ends_of_the_prompt_and_the_reply():
    manager = KVCacheManager(10**6, CacheLayout(0, 0, 1))
    prefill(manager, 1, 5000)
    decode(manager, 1, 5000, 5100)
    found = [nearest(manager, 1, position) for position in (5100, 5099, 4900, 3000, 2000)]
    assert found == [5100, 5000 - PROMPT_END_MARGIN, 2 * SNAPSHOT_INTERVAL, SNAPSHOT_INTERVAL, 0]
    prefill(manager, 1, 50_000)
    assert manager.used_bytes == MAX_SNAPSHOTS + 1


def test_snapshots_go_before_any_running_sequence_does():
    manager = KVCacheManager(3, CacheLayout(0, 0, 1))
    prefill(manager, 1, 3000, arrived=2)
    assert manager.used_bytes == 3
    prefill(manager, 2, 5, arrived=1)
    assert (manager.active()[0], nearest(manager, 1, 2999), nearest(manager, 1, 3000)) == (2, 0, 3000)


@pytest.mark.parametrize(("capacity", "answer"), [(4, (Outcome.DONE, 4)), (2, (Outcome.MISS, 0))])
def test_a_draft_can_be_rewound_if_its_states_had_room(capacity, answer):
    manager = KVCacheManager(capacity, CacheLayout(0, 0, 1))
    prefill(manager, 1, 2)
    assert manager.admit([(0, Row(1, 2, 4, 4, reserve=3))], SPAN).answers == [(Outcome.DONE, 6)]
    assert manager.admit([(0, Row(1, 3, 1, 1, reserve=4))], SPAN).answers == [answer]


def test_pools_that_have_each_been_full_are_compacted_into_one_budget():
    cache = SimulatedCache(40, LAYOUTS["recurrent"])
    cache.run([(0, Row(i, 0, 1, 1)) for i in range(20)], [[i] for i in range(20)], SPAN)
    cache.manager.release(0, range(19))
    cache.run([(0, Row(20, 0, 35 * PAGE_TOKENS, 1))], [[0] * 35 * PAGE_TOKENS], SPAN)
    assert cache.manager.extents == [36, 0, 2]
    assert cache.run([(0, Row(19, 1, 1, 1))], [[7]], SPAN)[1] == [[19, 7]]


def test_a_draft_takes_no_room_from_another_sequence():
    manager = KVCacheManager(4, CacheLayout(0, 0, 1))
    prefill(manager, 1, 2, arrived=1)
    prefill(manager, 2, 100, arrived=2)
    assert manager.admit([(0, Row(1, 2, 4, 4, reserve=3, arrived=1))], SPAN).answers == [(Outcome.DONE, 6)]
    assert nearest(manager, 2, 99) == 100 - PROMPT_END_MARGIN


def test_a_first_chunk_reserves_the_window_pages_of_its_prompt():
    manager = KVCacheManager(100, CacheLayout(0, 1, 0, window=1024, step_tokens=256))
    rows = [(0, Row(sequence, 0, 16, 0, reserve=5000, arrived=sequence)) for sequence in (1, 2)]
    assert [answer.outcome for answer in manager.admit(rows, SPAN).answers] == [Outcome.DONE, Outcome.FULL]


def test_a_span_without_full_attention_has_room_for_whole_contexts():
    layout = CacheLayout(1, 0, 10_000, context_length=1600)
    assert [layout.tokens_within(size) for size in (9999, 10_010, 10_100, 35_000)] == [0, 160, 1600, 4800]
