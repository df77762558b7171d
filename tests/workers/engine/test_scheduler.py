"""The scheduler, its batchers and its prefix cache, on a simulated swarm."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from petalgate_worker.engine.scheduling.scheduler import MAX_ROUTE_FAILURES
from petalgate_worker.model.kv_cache.allocation import PROMPT_END_MARGIN
from tests.support.simulated_cache import LAYOUTS
from tests.workers.engine.simulation import MAX_ACTIVE, RECOVERY_SECONDS, Swarm, one_route


class Schedule(RuleBasedStateMachine):
    @initialize(
        depth=st.integers(1, 3),
        drafting=st.booleans(),
        layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=2, max_size=3),
        pages=st.sampled_from([6, 30]),
        replay_bytes=st.sampled_from([0, 1500, 10**6]),
    )
    def start(self, depth, drafting, layouts, pages, replay_bytes):
        self.swarm = Swarm(depth, pages, drafting, layouts=layouts, replay_bytes=replay_bytes)

    @rule(
        prompt=st.integers(1, 60),
        reply=st.integers(1, 30),
        differs_at=st.none() | st.integers(0, 40),
        salt=st.sampled_from("aab"),
    )
    def arrive(self, prompt, reply, differs_at, salt):
        self.swarm.add(prompt, reply, salt, differs_at)

    @precondition(lambda self: self.swarm.running)
    @rule(data=st.data())
    def leave(self, data):
        sequence = self.swarm.running[data.draw(st.integers(0, len(self.swarm.running) - 1))]
        self.swarm.remove(sequence)
        self.swarm.scheduler.remove(sequence)

    @rule(seconds=st.sampled_from([0, 0.6]))
    def schedule(self, seconds):
        self.swarm.now += seconds
        self.swarm.schedule()

    @rule(choices=st.lists(st.integers(0, 3), min_size=1, max_size=6))
    def advance(self, choices):
        for choice in choices:
            if busy := [hop for hop in self.swarm.all_hops if hop.queue]:
                self.swarm.advance(busy[choice % len(busy)])
            self.swarm.schedule()

    @rule(index=st.integers(0, 3), fault=st.sampled_from(["die", "drain", "restart"]))
    def fault(self, index, fault):
        if fault == "restart":
            self.swarm.restart(index)
        else:
            setattr(self.swarm.hops[index], *(("alive", False) if fault == "die" else ("draining", True)))

    @invariant()
    def counts_add_up_and_replies_are_right(self):
        swarm, scheduler = self.swarm, self.swarm.scheduler
        assert scheduler.active <= MAX_ACTIVE
        assert scheduler.active + scheduler.waiting == len(set(swarm.running) - swarm.given_up.keys())
        swarm.check_replies()

    def teardown(self):
        if not hasattr(self, "swarm"):
            return
        swarm = self.swarm
        for index, hop in enumerate(swarm.hops):
            if not hop.alive:
                swarm.restart(index)
        swarm.turn()
        swarm.run_to_end()
        assert not any(hop.manager.used_bytes for hop in swarm.hops), "KV leaked"
        indexed = {entry.id for entry in swarm.scheduler._prefix_cache._evictable.values()}
        assert {key[1] for hop in swarm.hops for key in hop.manager._evictable} <= indexed, "a prefix leaked"


TestSchedule = Schedule.TestCase
TestSchedule.settings = settings(max_examples=150, stateful_step_count=40)


def test_a_long_prompt_goes_in_chunks_beside_the_decoding_rows():
    swarm = one_route(pages=100)
    swarm.add(2, 10)
    swarm.turn()
    swarm.add(40, 5)
    shapes = [[(row.length, row.outputs) for row in swarm.turn()[0].rows] for _ in range(4)]
    assert shapes == [[(1, 1), (15, 0)], [(1, 1), (15, 0)], [(1, 1), (10, 1)], [(1, 1), (1, 1)]]


def test_decoding_rows_are_shared_evenly_among_the_steps_in_flight():
    swarm = one_route(depth=3)
    for _ in range(3):
        swarm.add(2, 10)
    swarm.turn()
    assert [len(step.rows) for step in swarm.turn()] == [1, 1, 1]


def test_an_accepted_draft_token_saves_a_step_and_a_rejected_one_is_rewound():
    swarm = one_route(drafting=True)
    swarm.add(4, 7)
    rows = [step.rows[0] for step in swarm.run_to_end()]
    assert [(row.start, row.length) for row in rows] == [(0, 4), (4, 3), (6, 3), (8, 1), (9, 1)]


def test_a_full_cache_pauses_the_youngest():
    swarm = one_route()
    sequences = [swarm.add(10, 70, differs_at=index) for index in range(3)]
    swarm.run_to_end()
    assert swarm.finished == sequences


def test_a_sequence_that_found_a_node_full_is_tried_again_later():
    swarm = one_route(pages=1)
    swarm.add(10, 6)
    swarm.add(5, 5)
    swarm.turn()
    swarm.schedule()
    assert (swarm.scheduler.active, swarm.scheduler.waiting) == (1, 1)
    swarm.now += 1
    swarm.schedule()
    assert swarm.scheduler.active == 2


def test_a_key_with_few_sequences_goes_before_one_with_many():
    swarm = one_route()
    many = [swarm.add(2, 5, salt="many") for _ in range(MAX_ACTIVE + 1)]
    other = swarm.add(2, 5, salt="other")
    swarm.turn()
    assert [sequence.started for sequence in (*many, other)] == [True, True, False, False, True]


def test_a_sequence_waits_a_bounded_time_for_a_route():
    swarm = one_route()
    sequence = swarm.add(5, 5)
    swarm.turn()
    swarm.hops[0].alive = False
    swarm.turn()
    assert not swarm.given_up
    swarm.now += RECOVERY_SECONDS
    swarm.turn()
    assert swarm.given_up == {sequence: True}


def lose_route_in_a_step(swarm):
    swarm.schedule()
    hop = swarm.hops[0]
    swarm.restart(0)
    swarm.advance(hop)


def test_a_sequence_that_keeps_losing_routes_is_given_up():
    swarm = one_route()
    sequence = swarm.add(5, 5)
    for _ in range(MAX_ROUTE_FAILURES):
        assert not swarm.given_up
        lose_route_in_a_step(swarm)
    assert swarm.given_up == {sequence: False}


def test_lost_routes_do_not_count_against_a_sequence_that_gains_tokens():
    swarm = one_route()
    sequence = swarm.add(2, MAX_ROUTE_FAILURES + 1)
    for _ in range(MAX_ROUTE_FAILURES + 1):
        lose_route_in_a_step(swarm)
        swarm.turn()
    assert (swarm.finished, swarm.scheduler.reroutes) == ([sequence], MAX_ROUTE_FAILURES + 1)


def test_a_sequence_that_excludes_every_route_is_given_up_at_once():
    swarm = one_route()
    sequence = swarm.add(5, 5)
    sequence.excluded.add(swarm.hops[0])
    swarm.turn()
    assert swarm.given_up == {sequence: False}


@pytest.mark.parametrize("has_replica", [False, True])
def test_a_sequence_leaves_a_draining_hop_only_for_a_healthy_one(has_replica):
    swarm = one_route()
    swarm.add(5, 5)
    swarm.turn()
    swarm.hops[0].draining, swarm.hops[1].alive = True, has_replica
    (step,) = swarm.turn()
    assert (step.route[0], step.rows[0].start) == ((swarm.hops[1], 0) if has_replica else (swarm.hops[0], 5))


def test_choices_and_later_turns_fork_what_is_cached():
    swarm = one_route(pages=100)
    first, sibling = swarm.add(40, 10), swarm.add(40, 10)
    swarm.run_to_end()
    later = swarm.add(60, 1)
    (row,) = swarm.turn()[0].rows
    assert (first.cached_tokens, sibling.cached_tokens, later.cached_tokens) == (0, 39, 49)
    assert (row.start, row.length, row.parent is not None) == (49, 11, True)


@pytest.mark.parametrize(
    ("options", "second", "cached"),
    [
        ({}, {"differs_at": 37}, 37),
        ({}, {"salt": "another key"}, 0),
        ({"cache_tokens": 35}, {}, 35),
        ({"cache_tokens": 15}, {}, 0),
        ({"cache_tokens": 0}, {}, 0),
        ({"kv_reset_lengths": (42,)}, {}, 0),
        ({"kv_reset_lengths": (46,)}, {}, 40),
    ],
)
def test_how_much_of_a_finished_sequence_is_reused(options, second, cached):
    swarm = one_route(pages=100, **options)
    swarm.add(40, 1)
    swarm.run_to_end()
    later = swarm.add(45, 1, **second)
    swarm.run_to_end()
    assert later.cached_tokens == cached


def test_the_prefix_cache_evicts_the_least_recently_used():
    swarm = one_route(pages=100)
    cached = []
    for text in (0, 1, 0, 2, 0, 1):
        sequence = swarm.add(40, 1, differs_at=text)
        swarm.run_to_end()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 39, 0, 39, 0]


def test_no_draft_token_crosses_a_length_at_which_the_kv_is_reset():
    swarm = one_route(drafting=True, kv_reset_lengths=(6,))
    swarm.add(4, 7)
    swarm.turn()
    (row,) = swarm.turn()[0].rows
    assert (row.start, row.length) == (4, 2)


def test_a_long_prefix_draws_a_sequence_to_its_route():
    swarm = Swarm(pages=100, cache_tokens=1000)
    swarm.add(300, 1)
    route = swarm.run_to_end()[0].route
    swarm.add(2, 20)
    assert swarm.turn()[0].route == route
    later = swarm.add(310, 1)
    swarm.run_to_end()
    assert later.cached_tokens == 300


def test_a_prefix_that_the_nodes_have_dropped_costs_one_step():
    swarm = one_route(pages=100)
    swarm.add(40, 1)
    swarm.run_to_end()
    swarm.hops[2].manager.release(0)
    later = swarm.add(45, 1)
    starts = [swarm.turn()[0].rows[0].start for _ in range(4)]
    assert (starts, later.cached_tokens, swarm.running) == ([40, 0, 16, 32], 0, [])
    assert len(swarm.hops[0].released) == 2, "the first hop must free the prefix and the failed fork"


def test_a_sequence_that_ends_while_a_hop_fails_its_row_is_not_cached():
    swarm = one_route(pages=100)
    sequence = swarm.add(40, 5)
    swarm.turn()
    swarm.hops[2].manager.release(0)
    swarm.schedule()
    swarm.remove(sequence)
    swarm.turn()
    swarm.turn()
    swarm.add(45, 1)
    assert swarm.turn()[0].rows[0].parent is None


def test_a_prefix_on_a_draining_route_is_neither_followed_nor_forked_from_elsewhere():
    swarm = Swarm(pages=100, cache_tokens=1000)
    swarm.add(300, 1)
    swarm.run_to_end()[0].route[0].draining = True
    swarm.add(310, 1)
    (step,) = swarm.turn()
    assert (step.route[0].draining, step.rows[0].parent) == (False, None)


def test_preempted_sequences_go_before_waiting_ones():
    swarm = one_route()
    preempted = [swarm.add(2, 20) for _ in range(MAX_ACTIVE)]
    swarm.turn()
    waiting = swarm.add(2, 20)
    waiting.arrived = 0
    swarm.scheduler.remove(waiting)
    swarm.scheduler.add(waiting)
    swarm.restart(0)
    swarm.turn()
    assert ([len(sequence.tokens) for sequence in preempted], waiting.started) == ([4] * MAX_ACTIVE, False)


def test_each_loss_of_all_routes_starts_a_new_wait():
    swarm = one_route()
    swarm.add(5, 5)
    for _ in range(2):
        swarm.hops[0].alive = False
        swarm.turn()
        swarm.restart(0)
        swarm.turn()
        swarm.now += RECOVERY_SECONDS
    assert (swarm.given_up, swarm.scheduler.active) == ({}, 1)


@pytest.mark.parametrize(("rewinds", "lengths"), [(True, [3, 1, 1]), (False, [1, 1, 1])])
def test_drafts_crowd_out_no_row_and_go_only_to_hops_that_rewind(rewinds, lengths):
    swarm = one_route(drafting=True)
    swarm.hops[0].rewinds = rewinds
    for _ in range(3):
        swarm.add(2, 20)
    swarm.turn()
    swarm.hops[0].max_step_tokens = 5
    assert [row.length for row in swarm.turn()[0].rows] == lengths


@pytest.mark.parametrize(
    "layouts", [("recurrent", "recurrent"), ("full", "recurrent"), ("window", "both")], ids=str
)
def test_a_fork_without_a_snapshot_takes_the_nearest_and_leaves_one_for_the_next(layouts):
    swarm = one_route(pages=200, cache_tokens=10_000, layouts=layouts)

    def cached_tokens(prompt, differs_at=None):
        sequence = swarm.add(prompt, 40, differs_at=differs_at)
        swarm.run_to_end()
        return sequence.cached_tokens

    # The first turn, the second, the second again, and three prompts that share 90 tokens or so with those.
    assert [cached_tokens(200), cached_tokens(300), cached_tokens(300)] == [0, 239, 292]
    assert [cached_tokens(150, differs_at) for differs_at in (90, 91, 89)] == [0, 82, 82]


@pytest.mark.parametrize("choices", [3, 16])
@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("layout", ["recurrent", "window"])
@pytest.mark.parametrize("earlier_prompt", [0, 100, 400])
def test_the_choices_of_a_request_read_its_prompt_once(choices, depth, layout, earlier_prompt):
    swarm = one_route(depth=depth, pages=900, cache_tokens=10_000, layouts=[layout] * 2, max_active=16)
    if earlier_prompt:
        swarm.add(earlier_prompt, 40)
        swarm.run_to_end()
    sequences = [swarm.add(200, 20) for _ in range(choices)]
    swarm.run_pipelined(most_steps=400)
    assert min(sequence.cached_tokens for sequence in sequences[1:]) >= 200 - 2 * PROMPT_END_MARGIN - 1


def test_only_a_rewind_that_misses_stops_a_sequences_drafts():
    def speculates_after_a_miss(turns):
        swarm = one_route(pages=100, drafting=True, layouts=["recurrent"] * 2)
        sequence = swarm.add(4, 20)
        for _ in range(turns):
            swarm.turn()
        swarm.hops[0].manager.release(0)
        swarm.run_to_end()
        return sequence.speculates

    assert [speculates_after_a_miss(turns) for turns in (1, 2)] == [True, False]
