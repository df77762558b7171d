"""Each of the soak's checks fails when it should."""

import json

import pytest

from benchmarks.soak.cases import BrokenStreamError, Event, chat_outcome, response_outcome
from benchmarks.soak.footprint import growth
from benchmarks.soak.journal import Outage
from benchmarks.soak.usage import Account, saved_before
from petalgate.storage.keys import KeyUsage

REPLY = KeyUsage(1, 10, 5)


def response_events(deltas=("a", "b"), status="completed"):
    item = {"id": "msg_1", "content": [{"text": "ab"}]}
    usage = {"input_tokens": 10, "output_tokens": 5}
    bodies = [
        {"type": "response.output_item.added", "item": item},
        *({"type": "response.output_text.delta", "delta": delta} for delta in deltas),
        {
            "type": f"response.{status}",
            "response": {"status": status, "output": [item], "usage": usage, "error": None},
        },
    ]
    return [Event(n, json.dumps(body | {"sequence_number": n})) for n, body in enumerate(bodies)]


def test_a_response_must_bring_each_event_and_each_piece_of_text_once():
    events = response_events()
    assert response_outcome(events) == ("ab", (), "completed", REPLY)
    repeated, skipped = [*events[:2], *events[1:]], [events[0], *events[2:]]
    for wrong in (repeated, skipped, response_events("aab"), response_events(status="failed")):
        with pytest.raises(BrokenStreamError):
            response_outcome(wrong)


@pytest.mark.parametrize("data", [[], ['{"choices": []}'], ['{"error": {}}', "[DONE]"]])
def test_a_chat_must_end_whole(data):
    with pytest.raises(BrokenStreamError):
        chat_outcome([Event(None, each) for each in data])


def test_usage_is_exact_unless_the_gateway_was_killed():
    account = Account("plain", "key", finished=[(10, REPLY), (20, REPLY)])
    assert account.problem(KeyUsage(2, 20, 10)) is None
    assert account.problem(KeyUsage(2, 20, 9))
    assert account.problem(KeyUsage(2, 20, 11))
    account.certain_until, account.broken = 15, [REPLY]
    passes = [account.problem(KeyUsage(n, 10 * n, 5 * n)) is None for n in range(5)]
    assert passes == [False, True, True, True, False]


def test_usage_may_be_lost_only_back_to_the_last_time_that_it_could_be_stored():
    assert saved_before(100, [Outage(10, 20), Outage(101, 102)]) == 97
    assert saved_before(100, [Outage(80, 95)]) == 77
    assert saved_before(100, [Outage(60, 75), Outage(80)]) == 57


def test_growth_is_named():
    before = {"processes": 20, "MiB, gateway": 100, "descriptors, gateway": 30}
    assert not list(growth(before, {"processes": 20, "MiB, gateway": 110, "descriptors, gateway": 33}))
    grown = growth(before, {"processes": 21, "MiB, gateway": 120, "descriptors, gateway": 40})
    assert [problem.partition(" grew")[0] for problem in grown] == list(before)
    assert list(growth({"zombies": 1}, {"zombies": 1}))
