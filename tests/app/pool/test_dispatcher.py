from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from petalgate.pool import prefix_affinity
from petalgate.pool.dispatcher import MAX_CRASHES, Dispatcher, WorkerView, prefix_keys
from petalgate.pool.errors import GatewayError, GenerationFailedError, OverloadedError, UnavailableError

MAX_QUEUED, QUEUE_SECONDS, RECOVERY_SECONDS = 3, 10, 20


def make(*addresses, max_active=2):
    dispatcher = Dispatcher(MAX_QUEUED, QUEUE_SECONDS, RECOVERY_SECONDS)
    dispatcher.workers = {address: WorkerView(address, "m", "f", max_active, 100) for address in addresses}
    return dispatcher


def set_problem(dispatcher, address, problem):
    dispatcher.workers[address] = replace(dispatcher.workers[address], problem=problem)


class Client:
    def __init__(self, dispatcher, sequences=1, tokens=0, prompt=(), model="m", owner=""):
        self.answers = []
        self.request = dispatcher.open(model, sequences, self.answers.append, owner)
        self.request.outstanding_tokens, self.request.prefixes = tokens, prefix_keys(prompt)
        self.asked = 0

    def wait(self, dispatcher, now=0):
        self.asked += 1
        self.since = now
        dispatcher.enqueue(self.request, now)
        return self

    @property
    def waiting(self):
        return len(self.answers) < self.asked


class DispatcherMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.dispatcher = make("a", "b")
        self.clients = []
        self.now = 0

    def pick(self, data, condition):
        found = [client for client in self.clients if condition(client)]
        return found[data.draw(st.integers(0, len(found) - 1))] if found else None

    def close(self, client):
        self.clients.remove(client)
        self.dispatcher.close(client.request, self.now)

    @rule(sequences=st.sampled_from([1, 1, 1, 2, 5]), tokenized=st.booleans())
    def arrive(self, sequences, tokenized):
        try:
            self.clients.append(Client(self.dispatcher, sequences))
        except UnavailableError:
            assert not self.dispatcher.ready("m")
        except OverloadedError:
            assert len(self.clients) >= MAX_QUEUED
        else:
            if tokenized:
                self.clients[-1].wait(self.dispatcher, self.now)

    @rule(data=st.data())
    def finish_tokenizing(self, data):
        if client := self.pick(data, lambda client: not client.asked):
            client.wait(self.dispatcher, self.now)

    @precondition(lambda self: self.clients)
    @rule(data=st.data())
    def leave(self, data):
        self.close(self.pick(data, bool))

    @rule(address=st.sampled_from("ab"))
    def lose_worker(self, address):
        set_problem(self.dispatcher, address, "lost")
        for client in self.clients:
            if client.request.worker == address:
                client.request.crash_count += 1
                client.wait(self.dispatcher, self.now)
                assert client.request.worker != address

    @rule(address=st.sampled_from("ab"))
    def worker_returns(self, address):
        set_problem(self.dispatcher, address, "")
        self.dispatcher.dispatch(self.now)

    @rule(seconds=st.integers(1, 12))
    def time_passes(self, seconds):
        self.now += seconds
        self.dispatcher.dispatch(self.now)

    @invariant()
    def each_wait_gets_one_answer_in_time(self):
        for client in self.clients:
            assert client.asked - 1 <= len(client.answers) <= client.asked
            assert not client.waiting or self.now - client.since < RECOVERY_SECONDS
            if client.answers and isinstance(client.answers[-1], GatewayError):
                assert client.request.worker is None

    @invariant()
    def the_queue_is_bounded_and_no_worker_idles_beside_it(self):
        fresh = [client for client in self.clients if client.waiting and client.asked == 1]
        assert len(fresh) <= MAX_QUEUED
        assert self.dispatcher.queued == sum(client.waiting for client in self.clients)
        used = {client.request.worker for client in self.clients}
        assert not fresh or all(worker.address in used for worker in self.dispatcher.ready("m"))

    @invariant()
    def only_moved_streams_overfill_a_worker(self):
        for address in "ab":
            fresh = [
                c.request.sequences for c in self.clients if c.request.worker == address and c.asked == 1
            ]
            assert sum(fresh) <= 2 or len(fresh) == 1

    def teardown(self):
        for client in list(self.clients):
            self.close(client)
        assert not (self.dispatcher._queues or self.dispatcher._assigned or self.dispatcher._sequences)


TestDispatcher = DispatcherMachine.TestCase
TestDispatcher.settings = settings(max_examples=100, stateful_step_count=40)


def test_the_worker_with_fewest_outstanding_tokens_is_chosen():
    dispatcher = make("a", "b", max_active=8)
    answers = [
        Client(dispatcher, tokens=tokens).wait(dispatcher).answers for tokens in (1000, 400, 400, 400, 1)
    ]
    assert answers == [["a"], ["b"], ["b"], ["b"], ["a"]]


@pytest.mark.parametrize(("busier_by", "expected"), [(300, "a"), (3000, "b")])
def test_a_conversation_returns_to_its_worker_unless_that_is_clearly_busier(busier_by, expected):
    dispatcher = make("a", "b")
    first_turn = Client(dispatcher, prompt=range(500)).wait(dispatcher)
    dispatcher.close(first_turn.request, 0)
    assert Client(dispatcher, tokens=busier_by).wait(dispatcher).answers == first_turn.answers == ["a"]
    assert Client(dispatcher, prompt=range(700)).wait(dispatcher).answers == [expected]


def test_small_requests_do_not_overtake_a_large_one_that_is_held_back_for_an_older_worker():
    dispatcher = make("a")
    running, large, small = (Client(dispatcher, sequences).wait(dispatcher) for sequences in (1, 2, 1))
    assert large.waiting
    assert small.waiting
    dispatcher.close(running.request, 0)
    assert (large.answers, small.answers) == (["a"], [])


def test_a_stream_moves_only_to_the_same_weights():
    dispatcher = make("a", "b")
    dispatcher.workers["b"] = replace(dispatcher.workers["b"], fingerprint="other")
    client = Client(dispatcher).wait(dispatcher)
    set_problem(dispatcher, "a", "lost")
    assert client.wait(dispatcher).waiting
    dispatcher.dispatch(RECOVERY_SECONDS)
    assert isinstance(client.answers[-1], UnavailableError)


def test_a_request_that_kills_workers_spares_the_last_and_is_given_up():
    dispatcher = make("a", "b", "c")
    client = Client(dispatcher).wait(dispatcher)

    def kill_its_worker():
        set_problem(dispatcher, client.answers[-1], "lost")
        client.request.crash_count += 1
        client.wait(dispatcher)

    for _ in range(MAX_CRASHES - 1):
        kill_its_worker()
    assert client.waiting
    set_problem(dispatcher, "a", "")
    dispatcher.dispatch(0)
    kill_its_worker()
    assert isinstance(client.answers[-1], GenerationFailedError)
    assert dispatcher.ready("m")


@pytest.mark.parametrize("sizes", [(2048,), (1, 32, 32), (1,) * 34])
def test_an_owner_below_its_share_is_assigned_whatever_another_has_sent(sizes):
    dispatcher = make("a", max_active=32)
    for size in sizes:
        Client(dispatcher, size, owner="flood").wait(dispatcher)
    others = [Client(dispatcher, 8, owner="other").wait(dispatcher) for _ in range(2)]
    assert [client.answers for client in others] == [["a"], ["a"]]


def test_an_owner_at_its_share_of_a_full_worker_waits():
    dispatcher = make("a", max_active=4)
    Client(dispatcher, 4, owner="flood").wait(dispatcher)
    assert [Client(dispatcher, owner="other").wait(dispatcher).waiting for _ in range(3)] == [
        False,
        False,
        True,
    ]


def test_of_two_owners_the_one_served_longest_ago_goes_first():
    dispatcher = make("a", max_active=1)
    running, again, other = (Client(dispatcher, owner=owner) for owner in "xxy")
    running.wait(dispatcher)
    set_problem(dispatcher, "a", "loading")
    dispatcher.close(running.request, 0)
    assert again.wait(dispatcher).waiting and other.wait(dispatcher).waiting
    set_problem(dispatcher, "a", "")
    dispatcher.dispatch(0)
    assert (again.answers, other.answers) == ([], ["a"])


def test_a_full_queue_refuses_before_tokenizing_and_evicts_for_another_owner():
    dispatcher = make("a", max_active=1)
    flood = [Client(dispatcher, owner="flood").wait(dispatcher, now) for now in range(1 + MAX_QUEUED)]
    with pytest.raises(OverloadedError, match="queue of 3 is full"):
        Client(dispatcher, owner="flood")
    assert Client(dispatcher, owner="other").wait(dispatcher, 5).waiting
    assert [client.waiting for client in flood] == [False, True, True, False]
    assert isinstance(flood[-1].answers[0], OverloadedError)


def test_a_new_request_waits_for_the_queue_timeout():
    dispatcher = make("a", max_active=1)
    _, client = (Client(dispatcher).wait(dispatcher) for _ in range(2))
    dispatcher.dispatch(QUEUE_SECONDS - 1)
    assert client.waiting
    dispatcher.dispatch(QUEUE_SECONDS)
    assert isinstance(client.answers[0], OverloadedError)


@pytest.mark.parametrize("owner", ["", "other"])
def test_a_moved_request_goes_first_and_even_to_a_full_worker(owner):
    dispatcher = make("a", "b", max_active=1)
    moved, _, waiting = (Client(dispatcher, owner=each).wait(dispatcher) for each in ("", "", owner))
    set_problem(dispatcher, "a", "lost")
    assert (moved.wait(dispatcher).answers, waiting.answers) == (["a", "b"], [])


def test_a_long_prompt_goes_only_to_a_worker_whose_context_holds_it():
    dispatcher = make("a", "b")
    dispatcher.workers["b"] = replace(dispatcher.workers["b"], context_length=200)
    client = Client(dispatcher)
    client.request.context_length = 101
    assert client.wait(dispatcher).answers == ["b"]


def suspect(dispatcher):
    client = Client(dispatcher)
    client.request.crash_count, client.request.fingerprint = MAX_CRASHES - 1, "f"
    return client.wait(dispatcher)


def test_suspects_run_one_at_a_time():
    dispatcher = make("a", "b")
    assert [suspect(dispatcher).waiting for _ in range(2)] == [False, True]


def test_a_suspect_gets_the_last_worker_after_half_its_timeout():
    dispatcher = make("a", "b")
    set_problem(dispatcher, "b", "lost")
    client = suspect(dispatcher)
    assert client.waiting
    dispatcher.dispatch(RECOVERY_SECONDS / 2)
    assert client.answers == ["a"]


def test_owners_share_no_prefix():
    assert set(prefix_keys(range(500), "x")).isdisjoint(prefix_keys(range(500), "y"))


def test_the_oldest_prefixes_are_forgotten(monkeypatch):
    monkeypatch.setattr(prefix_affinity, "_MAX_PREFIXES", 15)
    dispatcher = make("a", "b", max_active=8)
    for prompt in (range(500), range(1, 501)):
        Client(dispatcher, tokens=1, prompt=prompt).wait(dispatcher)
    Client(dispatcher, tokens=1).wait(dispatcher)
    assert Client(dispatcher, prompt=range(500)).wait(dispatcher).answers == ["b"]


def admitting(*addresses, max_active=1):
    """Workers that decide admission themselves."""
    dispatcher = make(*addresses, max_active=max_active)
    dispatcher.workers = {key: replace(view, reports_queued=True) for key, view in dispatcher.workers.items()}
    return dispatcher


def queued_on_worker(dispatcher, now=0, **options):
    client = Client(dispatcher, **options).wait(dispatcher, now)
    dispatcher.mark_queued(client.request, now)
    return client


def test_nothing_is_held_back_for_a_worker_that_admits():
    dispatcher = admitting("a")
    assert [Client(dispatcher, size).wait(dispatcher).answers for size in (1, 32, 1)] == [["a"]] * 3
    assert dispatcher.queued == 0


def test_a_wait_on_a_worker_ends_at_the_queue_timeout_unless_the_request_starts():
    dispatcher = admitting("a")
    starting, waiting = queued_on_worker(dispatcher), queued_on_worker(dispatcher)
    dispatcher.mark_started(starting.request, "f")
    assert dispatcher.queued == 1
    dispatcher.dispatch(QUEUE_SECONDS)
    assert starting.answers == ["a"] and isinstance(waiting.answers[1], OverloadedError)


def test_a_wait_on_a_lost_worker_goes_on_elsewhere_with_the_same_deadline():
    dispatcher = admitting("a", "b")
    for _ in range(2):
        Client(dispatcher).wait(dispatcher)
    client = queued_on_worker(dispatcher)
    set_problem(dispatcher, "a", "lost")
    assert client.wait(dispatcher, QUEUE_SECONDS - 1).answers == ["a", "b"]
    dispatcher.mark_queued(client.request, QUEUE_SECONDS)
    assert isinstance(client.answers[-1], OverloadedError)


def test_the_queue_on_the_workers_evicts_from_the_owner_with_the_most():
    dispatcher = admitting("a")
    flood = [queued_on_worker(dispatcher, now, owner="flood") for now in range(MAX_QUEUED)]
    light = queued_on_worker(dispatcher, 5, owner="light")
    assert [len(client.answers) for client in (*flood, light)] == [1, 1, 2, 1]
    assert isinstance(flood[-1].answers[1], OverloadedError)


def test_a_waiting_request_tries_each_worker_once_and_again_when_that_has_emptied():
    dispatcher = admitting("a", "b")
    client = queued_on_worker(dispatcher)
    dispatcher.mark_queued(client.request, 0)
    dispatcher.dispatch(1)
    assert client.answers == ["a", "b"]
    dispatcher.workers["a"] = replace(dispatcher.workers["a"], idle=True)
    dispatcher.dispatch(2)
    assert client.answers == ["a", "b", "a"]


def test_a_long_conversation_waits_for_the_worker_that_has_it():
    dispatcher = admitting("a", "b")
    dispatcher.close(Client(dispatcher, prompt=range(100_000)).wait(dispatcher).request, 0)
    assert Client(dispatcher, tokens=50_000).wait(dispatcher).answers == ["a"]
    assert queued_on_worker(dispatcher, prompt=range(101_000)).answers == ["a"]


def test_a_finished_choice_frees_its_place():
    dispatcher = make("a", max_active=32)
    large, small = (Client(dispatcher, size).wait(dispatcher) for size in (32, 1))
    assert small.waiting
    dispatcher.set_sequences(large.request, 1, 0)
    assert small.answers == ["a"]


def test_a_request_goes_only_to_workers_with_the_template_that_tokenized_it():
    dispatcher = admitting("a", "b")
    dispatcher.workers = {
        key: replace(view, prompt_fingerprint=key) for key, view in dispatcher.workers.items()
    }
    client = Client(dispatcher)
    client.request.prompt_fingerprint = "b"
    assert client.wait(dispatcher).answers == ["b"]
    set_problem(dispatcher, "b", "lost")
    assert client.wait(dispatcher).waiting
