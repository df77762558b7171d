"""The replay of a lost span, on a simulated swarm of three spans."""

import random

import pytest
import torch

from petalgate_worker.engine.hop_inputs import HopInputCache
from petalgate_worker.model.rows import Row
from tests.support.simulated_cache import LAYOUTS
from tests.workers.engine.simulation import Swarm, one_route

PROMPT, REPLY = 100, 12


def three_spans(layout="full", replay_bytes=10**6, **options):
    return one_route(pages=100, layouts=[layout] * 3, replay_bytes=replay_bytes, cache_tokens=1000, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lost", [0, 2, 4])
@pytest.mark.parametrize("turns", [3, 10], ids=["in prefill", "in decode"])
@pytest.mark.parametrize("fault", ["dies", "dies in a step", "drains"])
def test_the_other_hops_compute_no_token_twice(layout, lost, turns, fault):
    swarm = three_spans(layout, depth=1)
    swarm.add(PROMPT, REPLY)
    for _ in range(turns):
        swarm.turn()
    if fault == "dies in a step":
        swarm.schedule()
    setattr(swarm.hops[lost], *(("draining", True) if fault == "drains" else ("alive", False)))
    swarm.hops[lost + 1].alive = True
    swarm.run_to_end()
    serving = [swarm.hops[index + (index == lost)] for index in (0, 2, 4)]
    assert [hop.computed for hop in serving] == [PROMPT + REPLY - 1] * 3
    assert fault != "drains" or not swarm.hops[lost].manager.used_bytes


def test_the_other_hops_keep_their_cache_until_the_only_node_returns():
    swarm = three_spans()
    swarm.add(PROMPT, REPLY)
    for _ in range(10):
        swarm.turn()
    swarm.hops[2].alive = False
    assert swarm.turn() == swarm.turn() == []
    swarm.restart(2)
    swarm.run_to_end()
    assert [hop.computed for hop in swarm.hops[::2]] == [PROMPT + REPLY - 1] * 3


def test_a_client_that_leaves_before_the_node_returns_frees_the_other_hops():
    swarm = three_spans()
    sequence = swarm.add(PROMPT, REPLY)
    swarm.turn()
    swarm.hops[2].alive = False
    swarm.turn()
    assert swarm.hops[0].manager.used_bytes
    swarm.remove(sequence)
    swarm.turn()
    assert (swarm.hops[0].manager.used_bytes, swarm.scheduler.hop_inputs.used_bytes) == (0, 0)


def test_beyond_the_memory_bound_every_hop_replays_from_the_token_ids():
    swarm = three_spans(replay_bytes=2 * 64 * 8)
    swarm.add(PROMPT, REPLY)
    for _ in range(10):
        swarm.turn()
        assert swarm.scheduler.hop_inputs.used_bytes <= 2 * 64 * 8
    swarm.restart(2)
    swarm.run_to_end()
    assert swarm.hops[0].computed > 2 * PROMPT


def test_a_later_turn_is_replayed_from_the_inputs_of_the_prefix_that_it_forked():
    swarm = three_spans()
    swarm.add(PROMPT, REPLY)
    swarm.run_to_end()
    later = swarm.add(130, REPLY)
    swarm.turn(), swarm.turn(), swarm.turn()
    swarm.restart(2)
    swarm.run_to_end()
    assert (later.cached_tokens, swarm.hops[0].computed) == (PROMPT + REPLY - 1, 130 + REPLY - 1)


def test_a_shared_prefix_is_replayed_once():
    swarm = three_spans()
    for _ in range(3):
        swarm.add(PROMPT, REPLY)
    for _ in range(10):
        swarm.turn()
    swarm.restart(2)
    swarm.run_to_end()
    assert max(hop.computed for hop in swarm.hops) <= PROMPT + 3 * REPLY


@pytest.mark.parametrize("seed", range(150))
def test_replies_are_right_whenever_hops_are_lost(seed):
    """The simulation checks every hop's cache at every step."""
    draw = random.Random(seed)
    layouts = (
        [draw.choice(["full", draw.choice(list(LAYOUTS))]) for _ in range(3)] if seed % 2 else ["full"] * 3
    )
    options = {"layouts": layouts, "cache_tokens": 300, "replay_bytes": draw.choice([3000, 10**6])}
    swarm = Swarm(draw.randint(1, 3), draw.choice([10, 40]), draw.random() < 0.7, **options)
    for _ in range(300):
        if len(swarm.running) < 4 and draw.random() < 0.1:
            swarm.add(draw.randint(1, 90), draw.randint(1, 30), draw.choice("aab"), draw.randint(0, 200))
        if (chance := draw.random()) < 0.04:
            swarm.restart(draw.randrange(6))
        elif chance < 0.05:
            draw.choice(swarm.hops).draining = True
        if busy := [hop for hop in swarm.all_hops if hop.queue]:
            swarm.advance(draw.choice(busy))
        swarm.now += 0.05
        swarm.schedule()
    swarm.turn()
    swarm.run_to_end()
    inputs = swarm.scheduler.hop_inputs
    inputs.release([entry.id for entry in swarm.scheduler._prefix_cache._evictable.values()])
    assert not inputs.used_bytes, "inputs leaked"
    assert not any(hop.manager.used_bytes for hop in swarm.hops), "KV leaked"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_come_back_bit_for_bit_through_forks_and_rewinds(dtype):
    states, cache = torch.randn(120, 6).to(dtype), HopInputCache(10**6)
    cache.write(3, [Row(1, 0, 50, 0)], states[:50])
    cache.write(3, [Row(2, 40, 30, 0, parent=1), Row(1, 35, 20, 0)], states[50:100])
    assert torch.equal(cache.read(3, [Row(1, 0, 55, 0)]), torch.cat([states[:35], states[80:100]]))
    assert torch.equal(cache.read(3, [Row(2, 33, 37, 0)]), torch.cat([states[33:40], states[50:80]]))


def test_finished_sequences_inputs_make_room_first():
    cache, states = HopInputCache(3 * 32 * 4), torch.zeros(32, 1)
    for sequence in (1, 2, 3):
        cache.write(0, [Row(sequence, 0, 32, 0)], states)
    cache.release([], [2])
    for sequence in (4, 5):
        cache.write(0, [Row(sequence, 0, 32, 0)], states)
    assert [cache.length(sequence, 0) for sequence in range(1, 6)] == [32, 0, 32, 32, 0]
