import pytest
from hypothesis import given
from hypothesis import strategies as st

from petalgate_worker.errors import OverloadedError
from petalgate_worker.pooling.scheduler import MAX_ACTIVE_TEXTS, MAX_TEXTS, BatchLimits, Job, PoolingScheduler

LIMITS = BatchLimits(tokens=100, padding_tokens=8)


def add(scheduler, lengths, owner=""):
    job = Job(owner, dict(enumerate(lengths)))
    scheduler.add(job)
    scheduler.admit()
    return job


def test_a_batch_takes_texts_of_a_like_length_from_every_request():
    scheduler = PoolingScheduler(LIMITS)
    jobs = [
        add(scheduler, lengths, owner) for owner, lengths in (("a", [10, 2]), ("b", [9, 40]), ("a", [11]))
    ]
    assert [(text.job, text.length) for text in scheduler.next_batch()] == [
        (jobs[1], 9),
        (jobs[0], 10),
        (jobs[2], 11),
    ]


@pytest.mark.parametrize("owner", ["bulk", "other"])
def test_a_query_does_not_wait_for_a_large_request(owner):
    scheduler = PoolingScheduler(LIMITS)
    add(scheduler, [50] * 1000, "bulk")
    scheduler.next_batch()
    query = add(scheduler, [5], owner)
    assert query in [text.job for _ in range(2) for text in scheduler.next_batch()]


def test_small_requests_do_not_starve_a_large_one():
    scheduler = PoolingScheduler(LIMITS)
    large = add(scheduler, [50] * 10)
    for _ in range(10):
        add(scheduler, [5])
        scheduler.next_batch()
    assert not large.lengths


def test_requests_wait_in_order_for_room_but_for_those_of_another_key():
    scheduler = PoolingScheduler(LIMITS)
    first = add(scheduler, [50] * (MAX_ACTIVE_TEXTS - 1))
    large, small, other = add(scheduler, [5] * 3), add(scheduler, [5]), add(scheduler, [5] * 3, "other")
    assert [job.admitted for job in (first, large, small, other)] == [True, False, False, True]
    assert scheduler.waiting == 4
    scheduler.remove(first)
    assert scheduler.admit() == [large, small]


def test_one_key_cannot_fill_the_queue():
    scheduler = PoolingScheduler(LIMITS)
    for _ in range(MAX_TEXTS // 2 // MAX_ACTIVE_TEXTS):
        add(scheduler, [1] * MAX_ACTIVE_TEXTS)
    with pytest.raises(OverloadedError, match="texts, and 32768 of one key"):
        add(scheduler, [1])
    assert add(scheduler, [1], "other").admitted
    with pytest.raises(OverloadedError, match="tokens"):
        add(scheduler, [2**15] * 1025, "third")


_ADD = st.tuples(st.sampled_from("ab"), st.lists(st.integers(1, 120), max_size=12))


@given(st.lists(_ADD | st.integers(0, 9) | st.none(), max_size=30))
def test_each_text_is_batched_once_and_within_the_limits(steps):
    scheduler, jobs, pending = PoolingScheduler(LIMITS), [], set()

    def run_batch():
        batch = scheduler.next_batch()
        assert bool(batch) == bool(pending)
        padded = len(batch) * max((text.length for text in batch), default=0)
        assert padded <= LIMITS.tokens or len(batch) == 1
        assert padded - sum(text.length for text in batch) <= LIMITS.padding_tokens
        for text in batch:
            pending.remove((text.job, text.choice))

    for step in steps:
        if step is None:
            run_batch()
        elif isinstance(step, tuple):
            jobs.append(add(scheduler, step[1], step[0]))
            pending |= {(jobs[-1], choice) for choice in range(len(step[1]))}
        elif step < len(jobs):
            scheduler.remove(job := jobs.pop(step))
            pending -= {text for text in pending if text[0] is job}
        assert (scheduler.active, scheduler.waiting) == (len(pending), 0)
    while pending:
        run_batch()
    assert not scheduler.next_batch()
