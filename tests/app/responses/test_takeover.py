"""Background responses outlive their gateway, on both back ends."""

import contextlib
import json
import queue
import signal
import sqlite3
from types import SimpleNamespace

import grpc
import jsonschema
import pytest

from petalgate_proto.v1 import worker_pb2 as pb
from tests.support import scripted_worker
from tests.support.processes import free_port, wait_for
from tests.support.stored_responses import Follower, gateways_with_key

HERMES = pb.ChatFormat(tools="hermes", reasoning="think")
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [
    {"type": "namespace", "name": "web", "tools": [{"type": "function", **WEATHER}]},
    {"type": "custom", "name": "shell"},
]
# Each piece with the delta that it ends with. The first two leave the parser inside a marker.
PIECES = [
    ("<think>h\0m</th", "h\0m"),
    ('ink>Wait é<tool_call>\n{"name": "web__weather", "arguments": {"city": "Os', '"Os'),
    ('lo"}}\n</tool_call>\n<tool_call>\n{"name": "shell", "arguments": {"input": "ls', "ls"),
]
LAST_PIECE = ' -l"}}\n</tool_call>'


@pytest.fixture
def gateways(launch, database):
    return gateways_with_key(launch, database)


@pytest.fixture
def on_sqlite(launch):
    return gateways_with_key(launch, None)


def settled(request):
    """What a worker is asked, but for the progress."""
    fields = ("prompts", "sampling", "constraint", "cache_salt", "own_markers", "fingerprint", "arrived")
    return [getattr(request, name) for name in fields]


def begun(gateway, worker, text="so far", **options):
    follower, call = Follower.create(gateway, **options), worker.next_call()
    call.say(text)
    return follower.read(text), call


def test_reasoning_and_calls_go_on_through_three_deaths(gateways, scripted):
    worker = scripted(chat_format=HERMES, defaults=pb.Sampling(temperature=0.7))
    options = {"tools": TOOLS, "max_output_tokens": 99, "include": ["reasoning.encrypted_content"]}
    gateway = gateways.start(worker)
    calm, call = Follower.create(gateway, **options), worker.next_call()
    for number, (piece, delta) in enumerate(PIECES):
        call.say(piece, tokens=[number, 50], cached_tokens=3)
        calm.read(delta)
    call.finish(LAST_PIECE)
    calm.read()
    # Its defaults must not matter to a response that has begun.
    later = scripted(chat_format=HERMES, defaults=pb.Sampling(temperature=0.1, top_k=3))

    follower, first = Follower.create(gateway, **options), worker.next_call()
    call, tokens, characters = first, [], 0
    for number, (piece, delta) in enumerate(PIECES):
        call.say(piece, tokens=[number, 50], cached_tokens=3)
        follower.read(delta)
        tokens, characters = [*tokens, number, 50], characters + len(piece)
        gateways.kill(gateway)
        gateway, call = gateways.start(later), later.next_call()
        assert settled(call.request) == settled(first.request)
        assert list(call.request.resume) == [pb.Progress(token_ids=tokens, text_offset=characters)]
        follower.connect(gateway)
    call.finish(LAST_PIECE)
    follower.read()

    def anonymous(each):
        text = json.dumps(each.events).replace(each.id.removeprefix("resp_"), "ID")
        for item in each.response["output"][2:]:
            text = text.replace(item["call_id"], item["name"])
        return text.replace(str(each.response["created_at"]), "0")

    assert anonymous(follower) == anonymous(calm)
    _, _, function, custom = follower.response["output"]
    assert (function["namespace"], function["arguments"]) == ("web", '{"city": "Oslo"}')
    assert (custom["input"], follower.response["status"]) == ("ls -l", "completed")
    assert (later.tokenized, first.request.sampling.HasField("seed")) == ([], True)
    assert Follower(follower.id).connect(gateway).read().events == follower.events
    gateways.stop(gateway)
    assert gateways.usage() == (2, 2 * len(first.request.prompts[0].token_ids), 2 * 7)


def test_one_of_two_takes_over_the_running_and_the_queued_and_fails_the_foreground(gateways, scripted):
    small, large = scripted(max_active=2), scripted()
    doomed, *others = gateways.start(small), gateways.start(large), gateways.start(large)
    running, _ = begun(doomed, small)
    foreground, _ = begun(doomed, small, background=False)
    queued = Follower.create(doomed, input="later", seed=5)
    seen = others[0].http.get(f"/v1/responses/{running.id}").json()
    assert seen == doomed.http.get(f"/v1/responses/{running.id}").json()
    assert (seen["status"], seen["output"][0]["content"][0]["text"]) == ("in_progress", "so far")
    assert others[0].http.get(f"/v1/responses/{queued.id}").json()["status"] == "queued"
    running.connect(others[1])

    gateways.kill(doomed)
    calls = sorted((large.next_call() for _ in range(2)), key=lambda call: call.request.sampling.seed == 5)
    assert [list(call.request.resume[0].token_ids) for call in calls] == [[7], []]
    for call in calls:
        call.finish(" on")
    assert (running.read().text, queued.connect(others[0]).read().text) == ("so far on", " on")
    assert [event["type"] for event in queued.events[:2]] == ["response.created", "response.in_progress"]
    failed = foreground.connect(others[0]).read().response
    assert (failed["status"], failed["output"][0]["content"][0]["text"]) == ("failed", "so far")
    gateways.stop(*others)
    assert large.calls.empty()


def test_sigterm_hands_a_response_on(gateways, scripted):
    worker = scripted()
    leaving, staying = gateways.start(worker, grace=0), gateways.start(worker)
    follower, call = begun(leaving, worker)
    gateways.stop(leaving)
    error = follower.read().error
    assert ("follow" in error["message"], error["sequence_number"]) == (True, len(follower.events) - 1)
    assert call.ended.wait(30)
    worker.next_call().finish(" on")
    assert (follower.connect(staying).read().text, follower.response["status"]) == ("so far on", "completed")
    gateways.stop(staying)
    assert gateways.usage() == (1, len(call.request.prompts[0].token_ids), 2)


def test_any_gateway_cancels_and_deletes(gateways, scripted):
    worker = scripted()
    running, other = gateways.start(worker), gateways.start()
    (first, first_call), (second, second_call) = begun(running, worker), begun(running, worker)
    cancelled = other.http.post(f"/v1/responses/{first.id}/cancel").json()
    assert (cancelled["status"], cancelled) == ("cancelled", first.read().response)
    assert other.http.delete(f"/v1/responses/{second.id}").json()["deleted"]
    assert (first_call.ended.wait(30), second_call.ended.wait(30)) == (True, True)
    assert running.http.get(f"/v1/responses/{second.id}").status_code == 404

    # This one has no gateway, since the other has no worker.
    orphan, _ = begun(running, worker)
    gateways.kill(running)
    cancelled = other.http.post(f"/v1/responses/{orphan.id}/cancel").json()
    assert (cancelled["status"], cancelled["usage"]["output_tokens"]) == ("cancelled", 1)
    assert orphan.connect(other).read().response == cancelled
    gateways.stop(other)
    assert gateways.usage() == (3, 3 * cancelled["usage"]["input_tokens"], 3)


def test_the_response_of_a_frozen_gateway_is_cancelled_without_it(on_sqlite, scripted):
    worker = scripted()
    frozen, other = on_sqlite.start(worker), on_sqlite.start()
    follower, call = begun(frozen, worker)
    frozen.process.signal(signal.SIGSTOP)
    call.say(" never")
    cancelled = other.http.post(f"/v1/responses/{follower.id}/cancel").json()
    frozen.process.signal(signal.SIGCONT)
    assert (follower.read().text, follower.response, cancelled["status"]) == (
        "so far",
        cancelled,
        "cancelled",
    )
    assert call.ended.wait(30)


def test_a_takeover_waits_for_its_weights_and_is_not_refused_by_a_full_queue(on_sqlite, scripted):
    worker, other_weights = scripted(), scripted(fingerprint="g", max_active=1)
    first = on_sqlite.start(worker)
    follower, _ = begun(first, worker)
    on_sqlite.kill(first)
    gateway = on_sqlite.start(max_queued=0)
    follower.connect(gateway)
    gateway.http.post("/admin/workers", json={"address": other_weights.address}).raise_for_status()
    gateway.wait_whole(workers=1)
    begun(gateway, other_weights)
    assert gateway.post(prompt="a").status_code == 429
    gateway.http.post("/admin/workers", json={"address": worker.address}).raise_for_status()
    worker.next_call().finish(" on")
    assert (follower.read().text, other_weights.calls.empty()) == ("so far on", True)


def test_a_takeover_that_a_full_worker_refuses_is_tried_again(on_sqlite, scripted, monkeypatch):
    worker, refused = scripted(), []
    first = on_sqlite.start(worker)
    follower, _ = begun(first, worker)

    class RefusedTwice(scripted_worker.Call):
        def __init__(self, order, reports):
            if len(refused) < 2:
                refused.append(order)
                reports.put(pb.Report(call=order.call, code=grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]))
                reports = queue.Queue()
            super().__init__(order, reports)

    monkeypatch.setattr(scripted_worker, "Call", RefusedTwice)
    on_sqlite.kill(first)
    follower.connect(on_sqlite.start(worker))
    [worker.next_call() for _ in range(3)][-1].finish(" on")
    assert (follower.read().text, follower.response["status"]) == ("so far on", "completed")


@pytest.mark.parametrize(
    ("states", "cause"), [([], "no worker for it is in reach"), ([{"fingerprint": "g"}], "its weights")]
)
def test_the_wait_for_a_worker_is_bounded(on_sqlite, scripted, states, cause):
    worker = scripted()
    first = on_sqlite.start(worker)
    follower, _ = begun(first, worker)
    on_sqlite.kill(first)
    gateway = on_sqlite.start(*(scripted(**state) for state in states), recovery_timeout=0.1)
    failed = follower.connect(gateway).read().response
    assert (failed["status"], failed["output"][0]["content"][0]["text"]) == ("failed", "so far")
    assert "within 1 s" in failed["error"]["message"]
    assert cause in failed["error"]["message"]


def test_a_checkpoint_that_this_version_reads_otherwise_fails_its_response(launch, on_sqlite, scripted):
    worker = scripted()
    first = on_sqlite.start(worker)
    changes = {
        "other events": ("progress", "so far", "<think>so far"),
        "a newer Petalgate": ("checkpoints", '"format":1', '"format":2'),
        "log has the cause": ("checkpoints", '"formats"', '"lost"'),
    }
    followers = {cause: begun(first, worker)[0] for cause in changes}
    on_sqlite.kill(first)
    with contextlib.closing(sqlite3.connect(launch.folder / "data/responses.sqlite3")) as db, db:
        for cause, (table, *texts) in changes.items():
            change = f"UPDATE {table} SET data = CAST(replace(data, ?, ?) AS BLOB) WHERE response = ?"
            db.execute(change, (*texts, followers[cause].id))
    gateway = on_sqlite.start(worker)
    for cause, follower in followers.items():
        assert cause in follower.connect(gateway).read().response["error"]["message"]
        assert follower.response["output"][0]["content"][0]["text"] == "so far"
    assert worker.calls.empty()


def test_a_response_that_kills_five_gateways_is_given_up_alone(on_sqlite, scripted):
    worker = scripted()
    gateway = on_sqlite.start(worker)
    (killer, _), (bystander, _) = begun(gateway, worker, seed=666), begun(gateway, worker)
    # From the third death on they run one at a time, and the bystander's turn comes before the fifth.
    for seeds in ({666, None}, {666, None}, {666}):
        on_sqlite.kill(gateway)
        gateway = on_sqlite.start(worker)
        assert {666 if worker.next_call().request.sampling.seed == 666 else None for _ in seeds} == seeds
    on_sqlite.kill(gateway)
    gateway, call = on_sqlite.start(worker), worker.next_call()
    call.say(" on", tokens=range(16))
    assert worker.next_call().request.sampling.seed == 666
    on_sqlite.kill(gateway)
    gateway = on_sqlite.start(worker)
    assert "5 gateways in a row" in killer.connect(gateway).read().response["error"]["message"]
    worker.next_call().finish("!")
    assert bystander.connect(gateway).read().text == "so far on!"


def test_a_response_that_was_taken_over_counts_against_its_keys_limit(launch, database, scripted):
    gateways, worker = gateways_with_key(launch, database, max_concurrent=1), scripted()
    first, second = gateways.start(worker, grace=0), gateways.start(worker)
    follower, _ = begun(first, worker)
    gateways.stop(first)
    call = worker.next_call()
    assert second.post(prompt="a").status_code == 429
    call.finish()
    follower.connect(second).read()
    begun(second, worker)


@pytest.mark.parametrize("delta", ["function_call_arguments", "output_text"])
def test_a_real_worker_gives_the_same_sampled_json_after_a_kill(launch, on_sqlite, tiny, delta):
    worker = SimpleNamespace(address=f"127.0.0.1:{free_port()}")
    process = launch.role("worker", model=tiny, addr=worker.address, local=True, threads=1)
    row = {"type": "string", "pattern": "^[a-zé]{12}$"}
    rows = {"type": "array", "items": row, "minItems": 72, "maxItems": 72}
    schema = {
        "type": "object",
        "properties": {"rows": rows},
        "required": ["rows"],
        "additionalProperties": False,
    }
    options = {"temperature": 1, "seed": 3, "frequency_penalty": 0.2}
    if delta == "output_text":
        options["text"] = {"format": {"type": "json_schema", "name": "save", "schema": schema}}
    else:
        options["tools"] = [{"type": "function", "name": "save", "parameters": schema}]
        options["tool_choice"] = {"type": "function", "name": "save"}
    gateway = on_sqlite.start(worker)
    calm = Follower.create(gateway, **options).read()
    follower = Follower.create(gateway, **options)
    while len(follower.text) < 30:
        follower.read(f"response.{delta}.delta")
    process.signal(signal.SIGSTOP)
    on_sqlite.kill(gateway)
    process.signal(signal.SIGCONT)
    assert len(follower.read().text) < len(calm.text)

    gateway = on_sqlite.start(worker)
    follower.connect(gateway).read()
    wait_for(lambda: "took over" in gateway.process.log, "the log line")
    assert (follower.text, follower.response["status"]) == (calm.text, "completed")
    assert follower.response["usage"]["total_tokens"] == calm.response["usage"]["total_tokens"]
    item = follower.response["output"][0]
    jsonschema.validate(json.loads(item.get("arguments") or item["content"][0]["text"]), schema)


def test_a_response_that_is_ended_without_its_gateway_counts_against_tokens_per_minute(
    launch, database, scripted
):
    gateways, worker = gateways_with_key(launch, database, tokens_per_minute=100), scripted()
    first = gateways.start(worker)
    follower = Follower.create(first)
    worker.next_call().say("x", tokens=[7] * 500)
    follower.read("x")
    gateways.kill(first)
    second = gateways.start(scripted(model="another"))
    assert second.http.post(f"/v1/responses/{follower.id}/cancel").json()["status"] == "cancelled"
    wait_for(lambda: gateways.usage()[0], "its usage")
    assert "tokens per minute" in second.post(prompt="a").json()["error"]["message"]
