"""Stored and background responses, with the worker's timing in the test's hands."""

import contextlib
import json
import random
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from tests.support.processes import wait_for

ASK = {"model": "org/name", "input": "hi"}


@pytest.fixture(scope="module")
def worker(module_scripted):
    return module_scripted()


def start(launch, worker, **options):
    gateway = launch.gateway(worker=worker.address, **options)
    gateway.wait_whole(workers=1)
    return gateway


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def gateway(request, module_launch, worker):
    server = request.getfixturevalue("_postgres_server") if request.param == "postgres" else None
    return start(module_launch, worker, database=server and server.new_database())


def answer(gateway, worker, text="ok", finish="stop", **options):
    with ThreadPoolExecutor() as threads:
        response = threads.submit(gateway.sdk.responses.create, **ASK | options)
        call = worker.next_call()
        call.say(text, finish)
        call.end()
        return response.result()


def events(gateway, response_id, limit=None, **request):
    """(id, data) pairs, as an EventSource sees them."""
    found = []
    with gateway.http.stream("GET", f"/v1/responses/{response_id}?stream=true", **request) as response:
        for line in response.iter_lines():
            if line.startswith("id: "):
                number = int(line[4:])
            elif line.startswith("data: "):
                found.append((number, json.loads(line[6:])))
                if len(found) == limit:
                    break
    return found


def test_the_events_of_reasoning_and_text(gateway, worker):
    stream = gateway.sdk.responses.create(**ASK, stream=True, instructions="be brief")
    worker.next_call().finish("<think>hm</think>yes")
    received = list(stream)

    def item(kind):
        return [
            "output_item.added",
            "content_part.added",
            f"{kind}.delta",
            f"{kind}.done",
            "content_part.done",
            "output_item.done",
        ]

    expected = ["created", "in_progress", *item("reasoning_text"), *item("output_text"), "completed"]
    assert [event.type.removeprefix("response.") for event in received] == expected
    assert [event.sequence_number for event in received] == list(range(len(received)))
    assert (received[10].content_index, received[10].output_index, received[10].delta) == (0, 1, "yes")
    response = received[-1].response
    assert (response.output_text, response.output[1].content[0].annotations) == ("yes", [])
    assert gateway.sdk.responses.retrieve(response.id) == response
    assert json.loads(worker.tokenized[-1].chat.messages_json)[0] == {"role": "system", "content": "be brief"}


def test_chat_reasoning_and_template_variables(gateway, worker):
    stream = gateway.stream(
        messages=[{"role": "user", "content": "a"}], chat_template_kwargs={"enable_thinking": True}
    )
    worker.next_call().finish("<think>hm</think>yes")
    deltas = [choice["delta"] for chunk in stream.read().chunks for choice in chunk["choices"]]
    assert deltas[1:3] == [{"reasoning_content": "hm"}, {"content": "yes"}]
    assert json.loads(worker.tokenized[-1].chat.variables_json) == {"enable_thinking": True}


def test_minus_infinity_is_strict_json(gateway, worker):
    stream, call = gateway.stream(prompt="a", logprobs=0), worker.next_call()
    call.say("b", "length", logprobs=[{"piece": b"b", "logprob": float("-inf")}])
    call.end()
    assert stream.read().chunks[0]["choices"][0]["logprobs"]["token_logprobs"] == [-9999.0]


def test_a_cut_reply_is_incomplete(gateway, worker):
    response = answer(gateway, worker, finish="length")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_conversation_outlives_the_deletion_of_its_start(gateway, worker):
    first = answer(gateway, worker, "one", instructions="only now")
    second = answer(gateway, worker, "two", previous_response_id=first.id, input="more")
    gateway.sdk.responses.delete(first.id)
    answer(gateway, worker, previous_response_id=second.id, input="last")
    contents = [message["content"] for message in json.loads(worker.tokenized[-1].chat.messages_json)]
    assert contents == ["hi", "one", "more", "two", "last"]
    with pytest.raises(openai.BadRequestError, match="no stored response"):
        gateway.sdk.responses.create(**ASK, previous_response_id=first.id)


def test_a_failure_makes_the_sdk_raise_and_is_stored(gateway, worker):
    stream = gateway.sdk.responses.create(**ASK, stream=True)
    response_id = next(stream).response.id
    worker.next_call().end(grpc.StatusCode.INTERNAL, "out of memory")
    with pytest.raises(openai.APIError, match="out of memory"):
        list(stream)
    assert gateway.sdk.responses.retrieve(response_id).error.message == "out of memory"


@pytest.mark.parametrize("background", [True, False])
def test_cancelling_or_leaving_stops_the_work_and_keeps_the_text(gateway, worker, background):
    stream, call = gateway.sdk.responses.create(**ASK, background=background, stream=True), worker.next_call()
    response_id = next(stream).response.id
    call.say("part")
    next(event for event in stream if event.type.endswith(".delta"))
    stream.close()
    if background:
        assert not call.ended.wait(0.3)
        assert gateway.sdk.responses.cancel(response_id).status == "cancelled"
    assert call.ended.wait(30)
    wait_for(lambda: gateway.sdk.responses.retrieve(response_id).status == "cancelled", "the cancellation")
    assert gateway.sdk.responses.retrieve(response_id).output_text == "part"


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_cut_at_random_events_has_no_gap_and_no_repeat(gateway, worker, seed):
    response = gateway.sdk.responses.create(**ASK, background=True)
    call, rng, seen = worker.next_call(), random.Random(seed), events(gateway, response.id, limit=1)
    for number in range(10):
        call.say(f"{number} ")
        while not any(event.get("delta", "").endswith(f"{number} ") for _, event in seen[-1:]):
            seen += events(gateway, response.id, limit=1, headers={"Last-Event-ID": str(seen[-1][0])})
        del seen[rng.randint(1, len(seen)) :]
    call.finish()
    rest = list(gateway.sdk.responses.retrieve(response.id, stream=True, starting_after=seen[-1][0]))
    whole = events(gateway, response.id)
    assert [number for number, _ in seen] + [event.sequence_number for event in rest] == list(
        range(len(whole))
    )
    assert seen == whole[: len(seen)]
    with gateway.sdk.responses.stream(response_id=response.id, starting_after=5) as stream:
        assert stream.get_final_response().output_text == "0 1 2 3 4 5 6 7 8 9 "
    over = gateway.http.get(
        f"/v1/responses/{response.id}?stream=true", headers={"Last-Event-ID": str(whole[-1][0])}
    )
    assert over.status_code == 204


def test_after_a_sigkill_every_event_that_was_sent_can_be_read(launch, worker):
    first = start(launch, worker)
    done = answer(first, worker)
    stream, call = first.sdk.responses.create(**ASK, stream=True), worker.next_call()
    response = next(stream).response
    call.say("so far")
    sent = events(first, response.id, limit=5)
    # A second gateway on the same folder leaves a living gateway's responses alone.
    assert start(launch, worker).sdk.responses.retrieve(response.id).status != "failed"
    first.process.signal(signal.SIGKILL)
    first.process.wait()

    again = start(launch, worker)
    *kept, (_, last) = events(again, response.id)
    assert (kept, last["type"]) == (sent, "response.failed")
    failed = again.sdk.responses.retrieve(response.id)
    assert (failed.status, failed.output_text) == ("failed", "so far")
    assert again.sdk.responses.retrieve(done.id) == done


def test_store_false_writes_nothing_and_old_responses_go(launch, worker):
    gateway = start(launch, worker)
    unstored = answer(gateway, worker, store=False)
    assert not (launch.folder / "data").exists()
    stored = [answer(gateway, worker).id for _ in range(3)]

    def found(gateway):
        return [gateway.http.get(f"/v1/responses/{name}").status_code for name in (unstored.id, *stored)]

    assert found(start(launch, worker, max_stored=2)) == [404, 404, 200, 200]
    assert found(start(launch, worker, retention_days=1e-9)) == [404] * 4
    with contextlib.closing(sqlite3.connect(launch.folder / "data/responses.sqlite3")) as database:
        assert database.execute("SELECT count(*) FROM events").fetchone() == (0,)


def test_a_database_of_a_newer_format_is_refused_untouched(launch):
    path = launch.folder / "responses.sqlite3"
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before, process = path.read_bytes(), launch.role("gateway", port=0, data_dir=launch.folder)
    assert process.wait() == 1
    assert "needs a newer Petalgate" in process.log
    assert path.read_bytes() == before


def test_an_item_reference_stands_for_a_stored_item(gateway, worker):
    first = answer(gateway, worker, "<think>hm</think>one")
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    answer(gateway, worker, input=[{"role": "user", "content": "hi"}, *references])
    message = json.loads(worker.tokenized[-1].chat.messages_json)[1]
    assert message == {"role": "assistant", "content": "one", "reasoning_content": "hm"}
