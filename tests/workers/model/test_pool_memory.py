"""The tensors behind the cache keep what they hold when they move, and when memory runs out."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from petalgate_worker.model.kv_cache import arena, manager, store
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import StepInput
from tests.support.families import family_model
from tests.workers.model.test_runner import Model, tokens


@given(st.lists(st.tuples(*[st.integers(0, 12)] * 3), max_size=6))
def test_an_arena_keeps_every_pools_units_however_it_is_divided(divisions):
    empty = torch.empty(0, 50), torch.empty(0, 33, dtype=torch.float16), torch.empty(0, 7)
    pools = [store.PoolTensors([layer, layer], rows, 0) for layer, rows in zip(empty, (2, 2, 1), strict=True)]
    memory = arena.Arena(pools, 12 * 2 * (400 + 132 + 28), torch.device("cpu"))
    for units in divisions:
        before = [layer.normal_().clone() for pool in pools for layer in pool.layers]
        with mock.patch.object(arena, "_MOVE_BYTES", 300):
            memory.divide(units)
        assert [len(pool.layers[1]) // pool.unit_rows for pool in pools] == list(units)
        for old, new in zip(before, (layer for pool in pools for layer in pool.layers), strict=True):
            assert torch.equal(old[: len(new)], new[: len(old)])


def test_memory_that_runs_out_in_a_resize_harms_no_other_sequence(tiny, monkeypatch):
    model, kept, allocate = Model(tiny, kv_tokens=100_000), tokens(41), store._empty_like
    model.step((1, kept[:20], 0, None), (2, tokens(30, seed=1), 0, None))
    long = StepInput(0, [Row(3, 0, 1, 1, reserve=4000)], model.head.embed([1]))
    # Two of the four layers have grown by then.
    enough = iter([True, True, False] * 2)

    def allocate_or_fail(*args):
        if not next(enough):
            raise torch.OutOfMemoryError
        return allocate(*args)

    with monkeypatch.context() as scarce:
        scarce.setattr(store, "_empty_like", allocate_or_fail)
        assert model.runner.run([long], range(4))[0].answers[0].outcome is Outcome.FULL
        # Else a step that can never fit would be tried without end.
        with pytest.raises(torch.OutOfMemoryError):
            model.runner.run([long], range(4))
    assert model.runner.occupancy.active.total() == 2
    answers = model.step((4, kept, 20, 1), (2, tokens(31, seed=1), 30, None))
    assert [answer.outcome for answer in answers] == [Outcome.DONE] * 2


def test_a_step_that_fails_midway_leaves_no_half_written_tokens(tiny, monkeypatch):
    model, ids = Model(tiny), tokens(12)
    model.step((1, ids[:10], 0, None))
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(model.runner._layers[2], "forward", lambda *_, **__: 1 / 0)
        model.step((1, ids[:11], 10, None))
    assert model.step((1, ids, 11, None))[0].outcome is Outcome.MISS


def test_memory_that_runs_out_in_a_compaction_leaves_no_sequence_with_anothers_units(zoo, monkeypatch):
    model, ids = Model(family_model(zoo, "qwen3_5")), tokens(21)
    model.step((1, tokens(40, seed=1), 0, None), (2, ids[:20], 0, None))
    model.runner.release(0, [1])
    with monkeypatch.context() as scarce:
        scarce.setattr(manager, "FRAGMENTATION", -1)
        scarce.setattr(store.PoolTensors, "copy", mock.Mock(side_effect=torch.OutOfMemoryError))
        assert model.step((3, ids[:2], 0, None))[0].outcome is Outcome.FULL
    assert model.step((2, ids, 20, None))[0].outcome is Outcome.MISS
