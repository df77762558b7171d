"""Responses on PostgreSQL, while a gateway is frozen or the database is away."""

import signal

import pytest

from tests.support.stored_responses import Follower, gateways_with_key


@pytest.fixture
def gateways(launch, postgres_url):
    return gateways_with_key(launch, postgres_url)


def begun(gateway, worker, **options):
    follower, call = Follower.create(gateway, **options), worker.next_call()
    call.say("so far")
    return follower.read("so far"), call


def test_a_frozen_gateway_loses_its_responses_and_its_followers_lose_nothing(gateways, scripted):
    worker = scripted()
    frozen, other = gateways.start(worker), gateways.start(worker)
    (ending, ending_call), (silent, silent_call) = (
        begun(frozen, worker, seed=1),
        begun(frozen, worker, seed=2),
    )
    foreground, foreground_call = begun(frozen, worker, background=False, store=True)
    frozen.process.signal(signal.SIGSTOP)
    # Once thawed, it tries to write the end of the first. It has nothing to write of the second.
    ending_call.finish(" stale")
    calls = sorted((worker.next_call() for _ in range(2)), key=lambda call: call.request.sampling.seed)
    assert Follower(foreground.id).connect(other).read().response["status"] == "failed"
    calls[0].say(" on")
    Follower(ending.id).connect(other).read(" on")

    frozen.process.signal(signal.SIGCONT)
    assert (silent_call.ended.wait(30), foreground_call.ended.wait(30)) == (True, True)
    ending.read(" on")
    for call in calls:
        call.finish("!")
    assert (ending.read().text, silent.read().text) == ("so far on!", "so far!")
    assert (ending.error, silent.error) == (None, None)
    assert ending.events == Follower(ending.id).connect(other).read().events
    assert (foreground.read().response["status"], "another gateway" in foreground.error["message"]) == (
        "failed",
        True,
    )
    gateways.stop(frozen, other)
    assert worker.calls.empty()
    assert gateways.usage() == (3, 3 * len(ending_call.request.prompts[0].token_ids), 3 + 2 + 1)


def test_stored_streams_pause_and_others_go_on(gateways, postgres, scripted):
    worker = scripted()
    running, other = gateways.start(worker), gateways.start(worker)
    stored, call = begun(running, worker)
    remote = Follower(stored.id).connect(other).read("so far")
    foreground, foreground_call = begun(running, worker, background=False)
    unstored, unstored_call = begun(running, worker, background=False, store=False)
    postgres.stop(crash=True)
    call.say(" on")
    foreground_call.finish(" on")
    unstored_call.finish(" on")
    assert (unstored.read().text, unstored.response["status"]) == ("so far on", "completed")
    for refused in (
        other.http.get(f"/v1/responses/{stored.id}"),
        other.http.post(f"/v1/responses/{stored.id}/cancel"),
        other.http.post("/v1/responses", json={"input": "hi", "background": True}),
    ):
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "database_unavailable")

    postgres.start()
    call.finish("!")
    assert (stored.read().text, foreground.read().text) == ("so far on!", "so far on")
    assert (remote.read().events, remote.error, foreground.error) == (stored.events, None, None)
    assert "took over" not in running.process.log + other.process.log


def test_after_the_timeout_streams_fail_and_a_background_response_still_goes_on(gateways, postgres, scripted):
    worker = scripted()
    running, other = (gateways.start(worker, database_timeout=0.5) for _ in range(2))
    stored, call = begun(running, worker)
    remote = Follower(stored.id).connect(other).read("so far")
    foreground, foreground_call = begun(running, worker, background=False)
    postgres.stop()
    for each in (call, foreground_call):
        each.say(" lost")
    for follower in (stored, remote, foreground):
        assert (follower.read().text, follower.error["code"]) == ("so far", "database_unavailable")
    assert (call.ended.wait(30), foreground_call.ended.wait(30)) == (True, True)

    postgres.start()
    resumed = worker.next_call()
    assert list(resumed.request.resume[0].token_ids) == [7]
    resumed.finish(" on")
    assert (stored.connect(other).read().text, stored.response["status"]) == ("so far on", "completed")
    assert foreground.connect(other).read().response["status"] == "failed"
    gateways.stop(running, other)
    assert gateways.usage() == (2, 2 * len(call.request.prompts[0].token_ids), 2 + 2)


def test_sigterm_ends_a_stream_with_an_error_event_while_the_database_is_frozen(gateways, postgres, scripted):
    worker = scripted()
    first, second = gateways.start(worker, grace=0), gateways.start(worker, grace=0)
    follower, call = Follower.create(first), worker.next_call()
    call.say("x")
    elsewhere = Follower(follower.read("x").id).connect(second).read("x")
    postgres.freeze()
    call.say("y")
    for gateway in (first, second):
        gateway.process.signal(signal.SIGTERM)
    assert all(each.read().error for each in (follower, elsewhere))
    postgres.thaw()
