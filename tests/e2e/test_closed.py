"""Real workers behind the cluster secret or certificates, and what keys keep apart in them."""

import ssl

import grpc
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from petalgate_common.rpc.channel_options import CHANNEL_OPTIONS
from petalgate_common.security.secret import Secret
from petalgate_common.security.tls import Tls, derived_tls
from petalgate_proto.v1 import localai_pb2, worker_pb2
from tests.support.certificates import issue
from tests.support.cluster import INSTRUMENTED, Gateway
from tests.support.metrics import scrape
from tests.support.processes import free_port, wait_for

SECRET, ADMIN = "s" * 24, "the-admin"
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (worker_pb2, localai_pb2, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
ASK = {"prompt": list(range(5, 85)), "max_tokens": 3, "ignore_eos": True}


def codes(address, tls, name):
    """How each RPC answers an empty message."""
    options = [*CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name)]
    found = {}
    with (
        grpc.secure_channel(address, tls.for_client(), options)
        if tls
        else grpc.insecure_channel(address, options) as channel
    ):
        for method in METHODS:
            call = channel.stream_stream(method)(iter([b""]), timeout=60)
            try:
                next(call, None)
                found[method] = "OK"
            except grpc.RpcError as error:
                found[method] = error.code().name
            call.cancel()
    return found


@pytest.fixture(scope="module")
def closed(module_launch, tiny):
    gateway = module_launch.gateway(secret=SECRET, api_key=ADMIN)
    options = {"model": tiny, "local": True, "addr": "127.0.0.1:0", "gateway": gateway.url}
    gateway.worker = module_launch.role("worker", secret=SECRET, max_active=4, **options)
    gateway.wait_whole(workers=1)
    return gateway


def test_every_rpc_needs_the_secret(closed):
    address, own = closed.status()["workers"][0]["address"], derived_tls(Secret(SECRET))
    other = derived_tls(Secret("t" * 24))
    for stranger in (None, own._replace(certificate=None, key=None), other, other._replace(ca=own.ca)):
        assert set(codes(address, stranger, own.name).values()) == {"UNAVAILABLE"}
    answers = codes(address, own, own.name)
    assert "UNAVAILABLE" not in answers.values()
    assert {code for method, code in answers.items() if method.startswith("/backend.")} == {"UNIMPLEMENTED"}


@pytest.mark.parametrize("unix", [False, True])
def test_a_worker_without_the_secret_gets_no_request(launch, tiny, unix):
    address = f"unix:{launch.folder}/w" if unix else f"127.0.0.1:{free_port()}"
    gateway = launch.gateway(secret=SECRET, worker=address)
    worker = launch.role("worker", model=tiny, local=True, addr=address, gateway=gateway.url)
    worker.wait_for_log("cannot register .*only a holder of the cluster secret")
    gateway.process.wait_for_log("differ in their secret")
    assert gateway.post(**ASK).status_code == 503
    assert [worker["state"] for worker in gateway.status()["workers"]] == ["connecting"]
    assert "handshake" not in "".join(
        line for line in gateway.process.log.lower().splitlines() if "differ" not in line
    )


def test_cached_prefixes_are_private_to_their_key(module_launch, closed):
    ann, bob = (closed.using(module_launch.keys("create", name)) for name in ("ann", "bob"))
    cached = [
        client.complete(**ASK)["usage"]["prompt_tokens_details"]["cached_tokens"]
        for client in (ann, bob, ann, bob)
    ]
    assert cached == [0, 0, 79, 79]


def test_a_call_of_many_prompts_does_not_hold_up_another_key(module_launch, closed):
    many, one = (closed.using(module_launch.keys("create", name)) for name in ("many", "one"))
    flood = many.stream(prompt=[[5, 6]] * 2000, max_tokens=50, ignore_eos=True)
    assert one.complete(**ASK)["usage"]["completion_tokens"] == 3
    assert (
        closed.wait_until(lambda status: status["workers"][0]["waiting"], "the flood's rest", timeout=10)
        > 1000
    )
    flood.close()
    closed.wait_idle()


def test_the_counters_equal_the_replies_usage_and_the_worker_logs_the_request_id(closed):
    before = scrape(closed)
    first = closed.post(prompt="a private prompt", max_tokens=9, n=3)
    usages = [
        first.json()["usage"],
        closed.stream(prompt=[5, 6, 7, 8] * 12, max_tokens=40, ignore_eos=True, logit_bias={5: 100})
        .read()
        .usage,
        closed.complete(prompt=[5, 6, 7, 8] * 13, max_tokens=2)["usage"],
        closed.complete(messages=[{"role": "user", "content": "hi"}], max_tokens=5)["usage"],
        closed.http.post("/v1/embeddings", json={"input": ["a", "b c"]}).json()["usage"],
    ]
    assert closed.post(prompt=[5] * 5000).status_code == 400
    wait_for(lambda: scrape(closed)("batch_size_count") > before("batch_size_count"), "the worker's counts")
    after = scrape(closed)

    def grew(name, **labels):
        return after(name, **labels) - before(name, **labels)

    for name in ("prompt_tokens", "completion_tokens"):
        assert grew(f"{name}_total") == sum(usage.get(name, 0) for usage in usages)
    assert (
        grew("cached_tokens_total")
        == sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages[:4])
        > 0
    )
    assert [grew("requests_total", route="/v1/completions", status=status) for status in ("200", "400")] == [
        3,
        1,
    ]
    assert (grew("time_to_first_token_seconds_count"), grew("queue_wait_seconds_count")) == (4, 5)
    assert grew("batch_size_sum") >= grew("batch_size_count") > 0
    closed.worker.wait_for_log(rf"\[{first.headers['x-request-id']}\] finished after")
    for log in (closed.worker.log, closed.process.log):
        assert not [word for word in ("private", SECRET, ADMIN) if word in log]


def test_draft_tokens_are_counted(launch, tiny):
    # Any other worker drafts only if the steps that it has timed say that this pays.
    worker = launch.role(
        "worker",
        program=INSTRUMENTED,
        env={"ALWAYS_DRAFT": "1"},
        model=tiny,
        draft_model=tiny,
        local=True,
        addr="127.0.0.1:0",
    )
    gateway = launch.gateway(worker=worker.wait_for_log(r"serving .* on (\S+)")[1])
    gateway.wait_whole(workers=1)
    usage = gateway.stream(prompt=[5, 6, 7, 8] * 12, max_tokens=40, ignore_eos=True, seed=1).read().usage
    wait_for(lambda: scrape(gateway)("accepted_tokens_total"), "the worker's counts")
    value = scrape(gateway)
    assert value("drafted_tokens_total") >= value("accepted_tokens_total")
    assert value("completion_tokens_total") == usage["completion_tokens"] == 40


def test_tls_from_certificate_files(launch, tiny):
    ca, certificate, key = issue(launch.folder / "ours")
    files, port = {"grpc_ca": ca, "grpc_cert": certificate, "grpc_key": key}, free_port()
    process = launch.gateway(tls_cert=certificate, tls_key=key, worker=f"localhost:{port}", **files)
    url = process.url.replace("127.0.0.1", "localhost")
    gateway = Gateway(url, process.process, verify=ssl.create_default_context(cafile=ca))
    worker = launch.role(
        "worker", model=tiny, local=True, addr=f"127.0.0.1:{port}", gateway=url, tls_ca=ca, **files
    )
    worker.wait_for_log("registered with https")
    gateway.wait_whole(workers=1)
    assert gateway.stream(**ASK).read().usage["completion_tokens"] == 3

    _, *foreign = issue(launch.folder / "theirs")
    for stranger in (
        None,
        Tls(None, None, ca.read_bytes()),
        Tls(*(path.read_bytes() for path in (*foreign, ca))),
    ):
        assert set(codes(f"127.0.0.1:{port}", stranger, "localhost").values()) == {"UNAVAILABLE"}
    mismatched = launch.role("gateway", port=0, tls_cert=certificate, tls_key=foreign[1])
    assert (mismatched.wait(), "a matching pair" in mismatched.log) == (1, True)
