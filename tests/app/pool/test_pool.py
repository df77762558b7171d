"""Admission and moves, at moments that only a scripted worker can hold still."""

import asyncio
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from petalgate.pool import registry
from petalgate_common.rpc.exchange import serve_exchange
from petalgate_proto.v1 import worker_pb2 as pb
from tests.support.processes import wait_for

# macOS has no 127.0.0.2, and many containers no ::1.
SECOND_HOST = "[::1]" if sys.platform == "darwin" else "127.0.0.2"


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def test_without_a_worker_the_gateway_is_alive_but_not_ready(pool):
    (gateway,) = pool()
    assert gateway.http.get("/healthz").status_code == 200
    for response in (
        gateway.http.get("/readyz"),
        gateway.http.get("/health"),
        gateway.post(prompt="a", stream=True),
    ):
        assert (response.status_code, response.json()["error"]["message"]) == (503, "no worker is connected")


def test_a_503_names_the_blocks_that_nobody_serves(pool):
    gateway, _ = pool({"phase": pb.PHASE_INCOMPLETE, "missing_blocks": [pb.BlockRange(start=15, end=30)]})
    for response in (gateway.http.get("/readyz"), gateway.post(prompt="a", stream=True)):
        assert response.status_code == 503
        assert "blocks 15:30" in response.json()["error"]["message"]


def test_each_model_has_its_own_workers_and_queue(pool):
    gateway, *workers = pool({"model": "a", "max_active": 1}, {"model": "b", "max_active": 1}, max_queued=0)
    assert [model.id for model in gateway.sdk.models.list()] == ["a", "b"]
    streams = []
    for worker in workers:
        streams.append(gateway.stream(model=worker.state.model, prompt="x"))
        assert worker.next_call()
        assert gateway.post(model=worker.state.model, prompt="x").status_code == 429
    assert gateway.post(prompt="x").status_code == 404


def overload(response):
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    return response.json()["error"]["message"]


def test_the_queue_is_bounded_in_length(pool, threads):
    gateway, worker = pool({"max_active": 1}, max_queued=1)
    running = gateway.stream(prompt="a")
    queued = threads.submit(gateway.text, prompt="b")
    gateway.wait_until(lambda status: status["queued"] == 1, "a queued request")
    assert "is full" in overload(gateway.post(prompt="c", stream=True))
    running.close()
    worker.next_call()
    worker.next_call().finish("kept")
    assert queued.result() == "kept"


def test_the_queue_is_bounded_in_time(pool):
    gateway, _ = pool({"max_active": 1}, max_queued=1, queue_timeout=1)
    running = gateway.stream(prompt="a")
    assert "within 1 s" in overload(gateway.post(prompt="b", stream=True))
    assert gateway.post(prompt=[5] * 5000).status_code == 400
    running.close()


def test_a_client_that_leaves_the_queue_never_reaches_a_worker(pool):
    gateway, worker = pool({"max_active": 1})
    running, first = gateway.stream(prompt="a"), worker.next_call()
    with pytest.raises(httpx.ReadTimeout):
        gateway.http.post("/v1/completions", json={"prompt": "b"}, timeout=0.5)
    gateway.wait_until(lambda status: status["queued"] == 0, "an empty queue")
    running.close()
    assert first.ended.wait(30)
    gateway.stream(prompt="c").close()
    assert worker.next_call().request.prompts[0].token_ids == [ord("c")]


def test_a_stalled_reader_holds_up_nobody_and_is_dropped(pool):
    gateway, worker = pool({"max_active": 1}, send_timeout=1, ping_interval=0.2)
    body = '{"prompt": "a", "stream": true}'
    with socket.create_connection((gateway.http.base_url.host, gateway.http.base_url.port)) as reader:
        reader.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        call = worker.next_call()
        for _ in range(40):
            call.say("x" * 2**19)
        assert call.ended.wait(30), "the reader was never dropped"
    stream = gateway.stream(prompt="b")
    worker.next_call().finish("next")
    assert stream.read().text == "next"


def test_a_move_carries_all_that_the_next_worker_needs(pool):
    gateway, first, second = pool({}, {})
    stream, call = gateway.stream(prompt="ab", n=2, max_tokens=9, stop="END"), first.next_call()
    call.say("é🌸", tokens=[1, 2])
    call.say("done", "stop", tokens=[3], choice=1)
    stream.read(lambda s: s.finishes)
    first.die()

    moved = second.next_call()
    assert list(moved.request.resume) == [
        pb.Progress(token_ids=[1, 2], text_offset=2),
        pb.Progress(token_ids=[3], text_offset=4, finished=True),
    ]
    assert moved.request.sampling.HasField("seed")
    for field in ("prompts", "sampling", "fingerprint", "arrived", "request_id"):
        assert getattr(moved.request, field) == getattr(call.request, field)
    moved.finish("!")
    usage = {"prompt_tokens": 2, "completion_tokens": 4}
    assert stream.read().outcome == ({0: "é🌸!", 1: "done"}, {0: "stop", 1: "stop"}, usage, None, True)


def test_running_and_queued_requests_wait_for_the_only_worker_to_return(pool, scripted, threads):
    gateway, worker = pool({"max_active": 1})
    running = gateway.stream(prompt="a")
    queued = threads.submit(gateway.text, prompt="b")
    gateway.wait_until(lambda status: status["queued"] == 1, "a queued request")
    worker.die()
    gateway.wait_until(lambda status: status["workers"][0]["state"] == "lost", "the loss")
    again = scripted(worker.address, max_active=1)
    again.next_call().finish("first")
    again.next_call().finish("second")
    assert (running.read().text, queued.result()) == ("first", "second")


def test_a_stream_that_nothing_can_save_ends_in_an_error_event(pool):
    gateway, worker = pool({}, recovery_timeout=1)
    stream = gateway.stream(prompt="a")
    worker.die()
    assert "no worker" in stream.read().error["message"]
    assert (stream.finishes, stream.done) == ({}, False)


def test_a_stream_moves_from_a_worker_that_has_lost_its_nodes(pool):
    gateway, first, second = pool({}, {})
    stream = gateway.stream(prompt="a")
    first.next_call()
    first.state.phase = pb.PHASE_INCOMPLETE
    second.next_call().finish("saved")
    assert stream.read().text == "saved"


def test_a_request_that_kills_its_workers_is_given_up(pool):
    gateway, worker = pool({})
    stream = gateway.stream(prompt="poison")
    for _ in range(3):
        worker.next_call().end(grpc.StatusCode.UNAVAILABLE, "Socket closed")
    assert "workers in a row" in stream.read().error["message"]
    assert worker.calls.empty()


def test_a_worker_that_shuts_down_is_no_crash_whatever_it_says(pool):
    gateway, worker = pool({})
    stream = gateway.stream(prompt="a")
    for _ in range(3):
        worker.next_call().end(grpc.StatusCode.UNAVAILABLE, "any words", draining=True)
    # A worker that predates `Report.draining` shows it only in its state.
    for _ in range(3):
        call = worker.next_call()
        worker.state.phase = pb.PHASE_DRAINING
        gateway.wait_until(lambda status: status["workers"][0]["state"] == "draining", "the drain")
        call.end(grpc.StatusCode.UNAVAILABLE, "any words")
        gateway.wait_until(lambda status: status["queued"] == 1, "the move")
        worker.state.phase = pb.PHASE_READY
    worker.next_call().finish("kept")
    assert stream.read().text == "kept"


async def test_a_draining_worker_marks_the_last_report_of_a_call():
    reports = asyncio.Queue()

    async def orders():
        yield pb.Orders(orders=[pb.Order(call=7, request=pb.GenerateRequest())])
        await asyncio.Event().wait()

    async def refuse(request, send):
        return 14, "why"

    serving = asyncio.create_task(serve_exchange(orders(), reports.put, refuse, lambda: True))
    assert list((await reports.get()).reports) == [pb.Report(call=7, code=14, details="why", draining=True)]
    serving.cancel()
    await asyncio.gather(serving, return_exceptions=True)


def test_sigterm_refuses_new_work_and_lets_streams_finish(pool):
    gateway, worker = pool({}, grace=600)
    stream, call = gateway.stream(prompt="a"), worker.next_call()
    gateway.process.signal(signal.SIGTERM)
    wait_for(lambda: gateway.http.get("/readyz").status_code == 503, "the drain")
    assert gateway.post(prompt="c").status_code == 503
    call.finish("whole")
    assert (stream.read().text, stream.done) == ("whole", True)
    assert gateway.process.wait() == 0


def test_a_stream_that_outlasts_the_grace_ends_in_an_error_event(pool):
    gateway, _ = pool({}, grace=1)
    endless = gateway.stream(prompt="a")
    gateway.process.signal(signal.SIGTERM)
    assert "shut down" in endless.read().error["message"]
    assert gateway.process.wait() == 0


def test_a_worker_behind_several_addresses_counts_once(launch, scripted):
    worker = scripted()
    gateway = launch.gateway(worker=[worker.address.replace("127.0.0.1", "localhost"), worker.address])
    gateway.wait_whole(workers=1)
    assert len(gateway.status()["workers"]) == 1


async def test_a_name_stands_for_its_addresses_as_they_change(scripted, monkeypatch):
    first = scripted()
    port = int(first.address.rpartition(":")[2])
    second = scripted(f"{SECOND_HOST}:{port}")
    hosts = ["127.0.0.1"]
    monkeypatch.setattr(registry, "_LOOKUP_SECONDS", 0.05)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(2, 1, 6, "", (host, port)) for host in hosts])
    workers = registry.WorkerRegistry([f"workers.test:{port}"], 10, lambda: None)
    running = asyncio.create_task(workers.run())

    async def expect(*addresses):
        def listed():
            return {client.address: client.phase for client in workers.distinct()} == dict.fromkeys(
                addresses, "ready"
            )

        await asyncio.to_thread(wait_for, listed, addresses, 30)

    await expect(first.address)
    hosts.append(SECOND_HOST.strip("[]"))
    await expect(first.address, second.address)
    hosts.remove("127.0.0.1")
    first.die()
    await expect(second.address)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
