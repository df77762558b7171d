"""Admission, the sharing of steps, and the reuse of long prefixes, on a simulated swarm."""

import pytest

from petalgate_worker.engine.scheduling.cost_model import StepCostModel
from petalgate_worker.model.kv_cache.allocation import PROMPT_END_MARGIN
from tests.workers.engine import simulation
from tests.workers.engine.simulation import STEP_TOKENS, Swarm, one_route


def add_request(swarm, choices, prompt, reply):
    sequences = [swarm.add(prompt, reply, differs_at=index) for index in range(choices)]
    for sequence in sequences:
        sequence.request_key = sequences[0]
    return sequences


def turns_to_first_token(swarm, sequence, most=200):
    length = len(sequence.tokens)
    return next(turn for turn in range(1, most) if swarm.turn() is None or len(sequence.tokens) > length)


def test_a_large_request_is_admitted_piece_by_piece_and_yields_a_place_to_a_small_one():
    swarm = one_route(pages=100, max_active=4)
    large = add_request(swarm, 10, 3, 30)
    swarm.turn()
    assert [sequence.started for sequence in large] == [True] * 4 + [False] * 6
    assert turns_to_first_token(swarm, swarm.add(3, 2)) == 1
    swarm.run_to_end()


def test_requests_of_one_key_do_not_displace_each_other():
    swarm = one_route(pages=100, max_active=4)
    for _ in range(4):
        swarm.add(3, 30)
    swarm.turn()
    assert turns_to_first_token(swarm, swarm.add(3, 2)) == 30


def test_a_light_key_takes_a_place_from_a_flood_which_resumes_from_its_cache():
    swarm = one_route(pages=100, max_active=4, cache_tokens=1000)
    for index in range(8):
        swarm.add(20, 30, "flood", index)
    for _ in range(10):
        swarm.turn()
    assert turns_to_first_token(swarm, swarm.add(3, 2, "light")) == 1
    swarm.run_to_end()
    assert swarm.hops[0].computed == 8 * 49 + 4


def test_a_key_takes_no_more_than_its_share():
    swarm = one_route(pages=100, max_active=4)
    for _ in range(4):
        swarm.add(3, 30, "first")
    swarm.turn()
    second = [swarm.add(3, 30, "second") for _ in range(4)]
    swarm.turn(), swarm.turn()
    assert [sequence.started for sequence in second] == [True, True, False, False]


def test_a_request_that_waits_for_kv_room_holds_up_none_that_fits_and_is_not_starved():
    swarm = one_route(pages=10, max_active=8)
    first = swarm.add(60, 20, differs_at=0)
    swarm.turn()
    large = swarm.add(140, 5, differs_at=1)
    swarm.turn()
    assert turns_to_first_token(swarm, swarm.add(5, 25, differs_at=2)) == 1
    assert not large.started
    for index in range(60):
        if len(swarm.running) < 6:
            swarm.add(20, 25, differs_at=3 + index % 10)
        swarm.turn()
    assert first in swarm.finished and large in swarm.finished


def test_keys_take_turns_at_kv_room():
    swarm = one_route(pages=10, max_active=8)
    flood = [swarm.add(100, 5, "flood", index) for index in range(5)]
    swarm.turn()
    light = swarm.add(100, 5, "light")
    swarm.run_to_end()
    assert swarm.finished == [*flood[:2], light, *flood[2:]]


def test_a_shared_prefix_counts_once_as_kv():
    swarm = one_route(pages=14, max_active=8, cache_tokens=1000)
    sequences = [swarm.add(100, 5) for _ in range(4)]
    swarm.turn()
    assert all(sequence.started for sequence in sequences)


def test_a_node_that_is_full_for_one_sequence_does_not_pause_admission():
    swarm = one_route(pages=4)
    swarm.hops[0].capacity_tokens = swarm.hops[2].capacity_tokens = 1000
    swarm.add(10, 20)
    refused = swarm.add(60, 2, differs_at=0)
    swarm.turn()
    small = swarm.add(5, 5, differs_at=1)
    swarm.schedule()
    assert refused.found_full and (small.started, swarm.scheduler.waiting) == (True, 1)


@pytest.mark.parametrize("salt", ["", "another key"])
def test_a_short_prompt_passes_a_long_one(salt):
    swarm = one_route(pages=1000)
    swarm.add(2000, 1)
    swarm.turn()
    assert turns_to_first_token(swarm, swarm.add(STEP_TOKENS // 2, 1, salt, 0)) == 1


def test_short_prompts_do_not_starve_a_long_one():
    swarm = one_route(pages=1000, max_active=8)
    long = swarm.add(10 * STEP_TOKENS, 1)
    for _ in range(20):
        swarm.add(14, 1, differs_at=0), swarm.add(14, 1, differs_at=1)
        swarm.turn()
    assert long in swarm.finished


def test_a_key_with_one_prompt_gets_as_much_prefill_as_one_with_many():
    swarm = one_route(pages=1000, max_active=8)
    for index in range(7):
        swarm.add(150, 1, "many", index)
    assert turns_to_first_token(swarm, swarm.add(160, 1, "one")) == 160 // (STEP_TOKENS // 2)


def test_drafts_leave_prefill_its_tokens():
    swarm = one_route(pages=100, drafting=True, max_active=8)
    for index in range(5):
        swarm.add(2, 40, differs_at=index % 2)
    swarm.turn()
    assert sum(row.length for row in swarm.turn()[0].rows) == 15
    swarm.add(200, 1)
    assert [row.length for row in swarm.turn()[0].rows] == [1] * 5 + [STEP_TOKENS - 5]


@pytest.mark.parametrize("layout", ["full", "recurrent", "window"])
@pytest.mark.parametrize("depth", [1, 3])
def test_requests_that_arrive_together_compute_their_prefix_once(layout, depth):
    swarm = Swarm(depth, pages=900, cache_tokens=10_000, layouts=[layout] * 2, max_active=8)
    for index in range(3):
        swarm.add(520, 1, differs_at=500 + index)
    swarm.run_pipelined(most_steps=400)
    assert swarm.hops[0].computed + swarm.hops[1].computed <= 500 + 3 * (20 + PROMPT_END_MARGIN)


def test_a_prompt_that_another_waits_for_is_computed_in_that_ones_turn():
    swarm = one_route(pages=1000, cache_tokens=10_000, max_active=8)
    swarm.add(2000, 1, differs_at=0)
    swarm.add(3000, 1)
    assert turns_to_first_token(swarm, swarm.add(50, 1, differs_at=48)) <= 8


def test_a_full_node_keeps_the_start_of_a_conversation():
    swarm = one_route(pages=20, cache_tokens=10_000)
    for prompt, differs_at in ((250, None), (150, 0)):
        swarm.add(prompt, 1, differs_at=differs_at)
        swarm.run_to_end()
    later = swarm.add(260, 1)
    swarm.run_to_end()
    assert later.cached_tokens == 10 * 16


def test_the_cap_keeps_the_start_of_a_conversation_and_frees_the_rest_on_the_nodes():
    swarm = one_route(pages=100, cache_tokens=160)
    swarm.add(300, 1)
    swarm.run_to_end()
    assert swarm.hops[0].manager._free_bytes == 90
    later = swarm.add(310, 1)
    swarm.run_to_end()
    assert later.cached_tokens == 160


def test_prefixes_that_a_node_has_evicted_cost_one_miss_between_them():
    swarm = one_route(pages=100, cache_tokens=10_000)
    for index in range(10):
        swarm.add(60, 1, differs_at=34 + index)
        swarm.run_to_end()
    swarm.hops[0].manager.release(0)
    swarm.add(40, 1, differs_at=33)
    assert sum(row.parent is not None for step in swarm.run_to_end() for row in step.rows) == 1


def test_one_keys_short_prompts_leave_another_keys_long_prompt_its_chunk(monkeypatch):
    monkeypatch.setattr(simulation, "STEP_TOKENS", 32)
    monkeypatch.setattr(simulation.Hop, "max_step_tokens", 32)
    monkeypatch.setattr(StepCostModel, "token_seconds", 100)
    swarm = one_route(pages=1000, max_active=8)
    swarm.add(2, 100, "stream")
    swarm.turn()
    long = swarm.add(200, 1, "long")
    for index in range(60):
        swarm.add(30, 1, "short", index % 16)
    for _ in range(200 // 8):
        swarm.turn()
    assert long in swarm.finished


def test_a_sequence_that_found_a_node_full_holds_up_no_longer_one_that_shares_a_running_prefix():
    swarm = one_route(pages=12, max_active=8, cache_tokens=1000)
    swarm.hops[0].capacity_tokens = swarm.hops[2].capacity_tokens = 1000
    swarm.add(100, 40)
    for _ in range(8):
        swarm.turn()
    refused = swarm.add(90, 2, differs_at=0)
    swarm.turn()
    sharing = swarm.add(102, 2)
    swarm.schedule()
    assert refused.found_full and sharing.started


def test_a_pass_over_a_queue_that_lacks_kv_room_asks_for_few_routes(monkeypatch):
    swarm, asked = one_route(pages=10, max_active=8, cache_tokens=0), []
    for index in range(50):
        swarm.add(100, 20, differs_at=index % 10)
    choose = swarm.choose
    monkeypatch.setattr(swarm, "choose", lambda *args: asked.append(args) or choose(*args))
    swarm.turn()
    assert swarm.scheduler.active == 1 and len(asked) < 10


def test_a_recurrent_sequence_is_displaced_between_its_rows_and_computes_nothing_twice():
    swarm = one_route(pages=100, max_active=2, cache_tokens=1000, layouts=["recurrent"] * 2)
    for index in range(2):
        swarm.add(20, 60, "flood", index)
    for _ in range(40):
        swarm.turn()
    swarm.schedule()
    light = swarm.add(3, 2, "light")
    swarm.run_to_end()
    assert (swarm.finished[0], swarm.hops[0].computed) == (light, 2 * 79 + 4)


def test_a_sequence_that_waited_for_a_place_gets_its_whole_time_at_the_next_loss():
    swarm = one_route(pages=100, max_active=1)
    add_request(swarm, 2, 3, 30)
    for _ in range(2):
        swarm.hops[0].alive = False
        swarm.turn(), swarm.turn()
        swarm.restart(0)
        swarm.turn()
        swarm.now += simulation.RECOVERY_SECONDS
    assert not swarm.given_up
