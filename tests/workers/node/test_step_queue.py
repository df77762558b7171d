import torch

from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import StepInput
from petalgate_worker.node.step_queue import QueuedStep, take_batch


def step(owner, sequence, tokens=1, span=range(2), parent=None):
    return QueuedStep(
        StepInput(owner, [Row(sequence, 0, tokens, 1, parent)], torch.empty(tokens, 1)), span, None, None
    )


def batches(*steps):
    waiting, result = list(steps), []
    while waiting:
        result.append([steps.index(taken) for taken in take_batch(waiting, max_tokens=10)])
    return result


def test_steps_of_different_workers_run_together():
    assert batches(step(1, 1), step(2, 1), step(3, 1)) == [[0, 1, 2]]


def test_a_workers_steps_keep_their_order():
    assert batches(step(1, 1), step(1, 1), step(1, 2), step(2, 1)) == [[0, 3], [1, 2]]


def test_a_fork_waits_for_its_parents_step():
    assert batches(step(1, 1), step(1, 2, parent=1)) == [[0], [1]]


def test_a_batch_has_one_span_and_a_bounded_size():
    assert batches(step(1, 1, 6), step(2, 1, 6), step(3, 1, span=range(1)), step(4, 1, 4)) == [
        [0, 3],
        [1],
        [2],
    ]
