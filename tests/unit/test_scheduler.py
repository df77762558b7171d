"""The scheduler, on hops that do real KV accounting and whose steps advance in any order."""

from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from petalgate_worker.engine.lane import Sequence
from petalgate_worker.engine.scheduler import MAX_LOSSES, Limits, Scheduler
from petalgate_worker.model.kv_cache.manager import KVCacheManager
from petalgate_worker.model.rows import Outcome

MAX_ACTIVE, STEP_TOKENS, RECOVERY = 3, 16, 1000


class Hop:
    max_step_tokens = STEP_TOKENS

    def __init__(self, pages=6):
        self.alive, self.draining, self.rewinds = True, False, True
        self.table = KVCacheManager(pages)
        self.released = set()
        self.queue = deque()

    def release(self, sequences, parked=()):
        self.table.park(0, parked)
        assert self.released.isdisjoint(sequences), "released twice"
        self.released.update(sequences)
        self.table.release(0, sequences)


class World:
    """Two spans with two replicas each, and the scheduler that uses them."""

    def __init__(self, depth=1, pages=6, guessing=False):
        self.guessing = guessing
        self.hops = [Hop(pages) for _ in range(4)]
        self.given_up = {}
        self.scheduler = Scheduler(
            self, Limits(MAX_ACTIVE, 32, depth, RECOVERY, 100), self.given_up.__setitem__
        )
        self.now = 0.0
        self.everyone = list(self.hops)
        self.running, self.finished = [], []

    def choose(self, tokens, load, shunned=()):
        def busyness(hop):
            return hop.draining, sum(count for route, count in load.items() if hop in route)

        spans = [[hop for hop in span if hop.alive] for span in (self.hops[:2], self.hops[2:])]
        return tuple(min(span, key=busyness) for span in spans) if all(spans) else None

    def add(self, prompt, reply):
        self.now += 0.001
        self.running.append(Sequence(list(range(prompt)), prompt + reply, self.now))
        self.scheduler.add(self.running[-1])
        return self.running[-1]

    def plan(self):
        steps = self.scheduler.plan(self.now)
        for step in steps:
            assert len(step.token_ids) <= STEP_TOKENS
            # A sequence's token at each position is that position.
            assert step.token_ids == [
                p for row in step.rows for p in range(row.start, row.start + row.length)
            ]
            step.route[0].queue.append((step, [Outcome.DONE] * len(step.rows)))
        self.running = [sequence for sequence in self.running if sequence not in self.given_up]
        return steps

    def advance(self, hop):
        step, outcomes = hop.queue.popleft()
        if not hop.alive:
            self.scheduler.fail(step)
            return
        going = [index for index, outcome in enumerate(outcomes) if outcome is Outcome.DONE]
        assert hop.released.isdisjoint(step.rows[index].sequence for index in going), (
            "a released sequence came back"
        )
        answers = hop.table.admit([(0, step.rows[index]) for index in going], range(1)).answers
        for index, answer in zip(going, answers, strict=True):
            outcomes[index] = answer.outcome
        if hop is step.route[0]:
            step.route[1].queue.append((step, outcomes))
            return
        for index, row in enumerate(step.rows):
            if row.outputs and outcomes[index] is Outcome.DONE and (sequence := step.sequence(index)):
                self.scheduler.extend(sequence, len(sequence.tokens))
                # Of two guesses, the second is treated as wrong.
                if row.outputs > 1:
                    self.scheduler.extend(sequence, len(sequence.tokens))
                if self.guessing and len(sequence.tokens) + 2 < sequence.limit:
                    sequence.draft = [len(sequence.tokens), len(sequence.tokens) + 1]
                if len(sequence.tokens) == sequence.limit:
                    self.scheduler.remove(sequence)
                    self.running.remove(sequence)
                    self.finished.append(sequence)
        self.scheduler.complete(step, outcomes, self.now)

    def turn(self):
        self.now += 0.3
        steps = self.plan()
        while busy := [hop for hop in self.everyone if hop.queue]:
            self.advance(busy[0])
        return steps

    def restart(self, index):
        self.hops[index].alive = False
        self.hops[index] = Hop()
        self.everyone.append(self.hops[index])


class Schedule(RuleBasedStateMachine):
    @initialize(depth=st.integers(1, 3), guessing=st.booleans())
    def start(self, depth, guessing):
        self.world = World(depth, guessing=guessing)

    @rule(prompt=st.integers(1, 60), reply=st.integers(1, 30))
    def arrive(self, prompt, reply):
        self.world.add(prompt, reply)

    @precondition(lambda self: self.world.running)
    @rule(data=st.data())
    def leave(self, data):
        sequence = self.world.running.pop(data.draw(st.integers(0, len(self.world.running) - 1)))
        self.world.scheduler.remove(sequence)
        self.world.scheduler.remove(sequence)

    @rule(seconds=st.sampled_from([0, 0.6]))
    def plan(self, seconds):
        self.world.now += seconds
        self.world.plan()

    @rule(choices=st.lists(st.integers(0, 3), min_size=1, max_size=6))
    def advance(self, choices):
        for choice in choices:
            if busy := [hop for hop in self.world.everyone if hop.queue]:
                self.world.advance(busy[choice % len(busy)])
            self.world.plan()

    @rule(index=st.integers(0, 3), fate=st.sampled_from(["die", "drain", "restart"]))
    def fault(self, index, fate):
        if fate == "restart":
            self.world.restart(index)
        else:
            setattr(self.world.hops[index], *(("alive", False) if fate == "die" else ("draining", True)))

    @invariant()
    def counts_add_up(self):
        scheduler = self.world.scheduler
        assert scheduler.active <= MAX_ACTIVE
        assert scheduler.active + scheduler.waiting == len(
            set(self.world.running) - self.world.given_up.keys()
        )
        for sequence in self.world.running + self.world.finished:
            assert sequence.tokens == list(range(len(sequence.tokens))), "a token was lost or repeated"

    def teardown(self):
        if not hasattr(self, "world"):
            return
        world = self.world
        for index, hop in enumerate(world.hops):
            if not hop.alive:
                world.restart(index)
        for _ in range(100 * len(world.running) + 2):
            world.turn()
        assert not world.running, "a sequence starved"
        assert not any(hop.table.used_pages for hop in world.hops), "KV leaked"
        parked = {holder.id for holder in world.scheduler._prefixes._parked.values()}
        assert all(sequence in parked for hop in world.hops for _, sequence in hop.table._parked), (
            "a prefix leaked"
        )


TestSchedule = Schedule.TestCase
TestSchedule.settings = settings(max_examples=100, stateful_step_count=40)


def one_route(**options):
    world = World(**options)
    world.hops[1].alive = world.hops[3].alive = False
    return world


def test_a_long_prompt_goes_in_chunks_beside_the_decoding_rows():
    world = one_route(pages=100)
    world.add(2, 10)
    world.turn()
    world.add(40, 5)
    shapes = [[(row.length, row.outputs) for row in world.turn()[0].rows] for _ in range(4)]
    assert shapes == [[(1, 1), (15, 0)], [(1, 1), (15, 0)], [(1, 1), (10, 1)], [(1, 1), (1, 1)]]


def test_a_full_cache_pauses_the_youngest():
    world = one_route()
    sequences = [world.add(10, 70) for _ in range(3)]
    while world.running:
        world.turn()
    assert world.finished == sequences


def test_a_sequence_waits_a_bounded_time_for_a_route():
    world = one_route()
    sequence = world.add(5, 5)
    world.turn()
    world.hops[0].alive = False
    world.turn()
    assert not world.given_up
    world.now += RECOVERY
    world.turn()
    assert world.given_up == {sequence: True}


def test_a_sequence_that_keeps_losing_routes_is_given_up():
    world = one_route()
    sequence = world.add(5, 5)
    for _ in range(MAX_LOSSES):
        assert not world.given_up
        world.plan()
        hop = world.hops[0]
        world.restart(0)
        world.advance(hop)
    assert world.given_up == {sequence: False}


def test_choices_and_later_turns_fork_what_is_cached():
    world = one_route(pages=100)
    first, sibling = world.add(40, 10), world.add(40, 10)
    while world.running:
        world.turn()
    later = world.add(60, 1)
    (row,) = world.turn()[0].rows
    assert (first.cached, sibling.cached, later.cached) == (0, 39, 49)
    assert (row.start, row.length, row.parent is not None) == (49, 11, True)


def test_a_prefix_that_the_nodes_have_dropped_costs_one_step():
    world = one_route(pages=100)
    world.add(40, 1)
    for _ in range(5):
        world.turn()
    world.hops[2].table.release(0)
    later = world.add(45, 1)
    starts = [world.turn()[0].rows[0].start for _ in range(4)]
    assert (starts, later.cached, world.running) == ([40, 0, 16, 32], 0, [])
