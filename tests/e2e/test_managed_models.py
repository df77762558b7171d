"""One machine's models, managed while it serves. The hub is a stand-in on loopback."""

import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.machines.outcomes import assert_serves
from tests.support.hub import StandInHub
from tests.support.managed import listed, run_models, wait_for_state
from tests.support.pooling_models import tiny_embedder
from tests.support.processes import PETALGATE, wait_for


@pytest.fixture(scope="module")
def other(zoo):
    return zoo.get("other-tiny", seed=1)


@pytest.fixture(scope="module")
def served(module_launch, tiny, other):
    launch = module_launch
    shutil.copytree(tiny, launch.folder / "a")
    for name in ("b", "repositories/fetched", "repositories/users"):
        shutil.copytree(other, launch.folder / name)
    hub = StandInHub(launch.folder / "repositories")
    launch.callback(hub.close)
    env = hub.env(launch.folder / "hf")
    admin, user = launch.keys("create", "admin", admin=True), launch.keys("create", "user")
    gateway = launch.up(model=["a", "b"], workers=1, nodes=0, grace=0, env=env).using(admin)

    def models(*words, status=0):
        return run_models(launch, gateway, *words, key=admin, status=status)

    return SimpleNamespace(launch=launch, gateway=gateway, models=models, user=user, admin=admin, env=env)


def cached_files(served, name):
    return sorted(served.launch.folder.glob(f"hf/hub/models--org--{name}/blobs/*"))


def test_both_models_are_served_and_listed(served, tiny, other):
    assert_serves(served.gateway, tiny, model="a")
    assert_serves(served.gateway, other, model="b")
    rows = [line.split() for line in served.models("list").splitlines()]
    assert [row[:4] for row in rows[1:]] == [[name, "chat", "ready", "4,096"] for name in "ab"]
    (shown,) = json.loads(served.models("list", "b", "--json"))["data"]
    assert shown["machines"][0]["disk_bytes"] > (other / "model.safetensors").stat().st_size
    assert shown["machines"][0]["fetched_bytes"] == 0


def test_only_admins_manage_models(served):
    http = served.gateway.using(served.user).http
    refusals = (
        http.get("/admin/models"),
        http.post("/admin/models", json={"model": "b"}),
        http.delete("/admin/models/b"),
    )
    assert [response.status_code for response in refusals] == [403] * 3


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"model": "./nowhere"}, 409, "there is no folder ./nowhere"),
        ({"model": "org/nothing"}, 409, "no such folder or hub model"),
        ({"model": "org/fetched", "max_memory": "10K"}, 409, "org/fetched does not fit"),
        ({"model": "b", "max_context": 100}, 409, "unload it first"),
        ({"model": "b", "alias": "a"}, 409, "a is the id of a model"),
        ({"model": "b", "alias": "<b>"}, 400, "alias"),
        ({"model": "b\n"}, 400, "model"),
        ({"model": "b", "blocks": "0:2"}, 400, "blocks"),
    ],
)
def test_a_load_that_is_refused_names_the_cause_and_leaves_nothing(served, body, status, cause):
    response = served.gateway.http.post("/admin/models", json=body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (status, True), (
        response.text
    )
    assert list(listed(served.gateway)) == ["a", "b"]
    assert cached_files(served, "fetched") == []


def test_ctrl_c_undoes_a_load(served):
    words = ["models", "load", "org/fetched", "--url", served.gateway.url, "--api-key", served.admin]
    before = len(served.gateway.process.family())
    load = served.launch.run([PETALGATE, *words])
    load.wait_for_log("127.0.0.1: ")
    load.signal(signal.SIGINT)
    assert load.wait() == 1
    assert list(listed(served.gateway)) == ["a", "b"]
    assert (cached_files(served, "fetched"), len(served.gateway.process.family())) == ([], before)


def test_rm_frees_what_was_fetched_and_nothing_of_the_users(served):
    script = "import huggingface_hub as hub; hub.hf_hub_download('org/users', 'model.safetensors')"
    download = served.launch.run([sys.executable, "-c", script], served.env)
    assert download.wait() == 0, download.log
    own = cached_files(served, "users")
    for name in ("fetched", "users"):
        served.models("pull", f"org/{name}")
    size = sum(path.stat().st_size for path in cached_files(served, "fetched"))
    pulled = listed(served.gateway)["org/fetched"]
    assert (pulled["state"], pulled["machines"][0]["fetched_bytes"]) == ("unloaded", size)
    assert len(cached_files(served, "users")) > len(own) == 1
    for name in ("fetched", "users"):
        served.models("rm", f"org/{name}")
    assert (cached_files(served, "fetched"), cached_files(served, "users")) == ([], own)
    assert "there is no model" in served.models("rm", "org/fetched", status=1)


def test_an_idle_model_is_unloaded_and_the_next_requests_load_it(served, other):
    gateway = served.gateway
    served.models("load", "b", "--alias", "small", "--idle-timeout", "1")
    wait_for_state(gateway, "b", "idle")
    assert {worker["model"] for worker in gateway.status()["workers"]} == {"a"}
    offered = {
        each["id"]: (each["root"], each["max_model_len"])
        for each in gateway.http.get("/v1/models").json()["data"]
    }
    assert offered == {"a": ("a", 4096), "b": ("b", 4096), "small": ("b", 4096)}
    refusal = gateway.http.post("/v1/rerank", json={"model": "b", "query": "q", "documents": ["d"]})
    assert (refusal.json()["error"]["code"], listed(gateway)["b"]["state"]) == ("wrong_model_kind", "idle")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda name: assert_serves(gateway, other, model=name), ("b", "small")))

    def longest_wait():
        return max(
            request["queue_seconds"] or 0
            for request in gateway.http.get("/admin/requests?limit=4").json()["data"]
        )

    # A load takes at least a few of the launcher's reports.
    wait_for(lambda: longest_wait() > 0.25, "the wait to be in a request's figures", 30)
    served.models("load", "small", "--idle-timeout", "0")


def test_no_chat_model_stands_in_for_an_embedding_model_that_is_loading(served):
    gateway = served.gateway
    tiny_embedder(served.launch.folder / "encoder")
    gateway.http.post("/admin/models?wait=false", json={"model": "encoder"})
    wait_for(lambda: listed(gateway)["encoder"]["kind"], "the model's kind")
    replies = []
    while not replies or replies[-1].status_code == 503:
        replies.append(gateway.http.post("/v1/embeddings", json={"input": "a river"}))
    assert replies[-1].json()["model"] == "encoder"
    for command in ("unload", "rm"):
        served.models(command, "encoder")


def test_an_unload_refuses_new_requests_and_lets_a_stream_finish(served):
    gateway = served.gateway
    stream = gateway.stream(model="a", prompt="hi", max_tokens=1500, ignore_eos=True).read(lambda s: s.text)
    assert gateway.http.delete("/admin/models/a?wait=false").json()["state"] == "unloading"
    refusal = gateway.post(model="a", prompt="hi")
    assert (refusal.status_code, refusal.json()["error"]["message"]) == (404, "a is being unloaded")
    assert gateway.complete(prompt="hi", max_tokens=1)["model"] == "b"
    assert (stream.read().usage["completion_tokens"], stream.error) == (1500, None)
    wait_for_state(gateway, "a", "unloaded")


def test_a_restart_keeps_the_set_and_the_first_model_can_come_back(served, tiny, other):
    up = served.gateway.process
    up.signal(signal.SIGTERM)
    assert up.wait() == 0
    gateway = served.launch.up(model=["a", "b"], workers=1, nodes=0, env=served.env).using(served.admin)
    assert "a stays unloaded" in gateway.process.log
    assert {name: model["state"] for name, model in listed(gateway).items()} == {
        "a": "unloaded",
        "b": "ready",
    }
    assert_serves(gateway, other, model="small")

    # The next gateway goes on with a load that this one began.
    assert gateway.http.post("/admin/models?wait=false", json={"model": "a"}).status_code == 202
    (child,) = [each for each in gateway.process.family() if "petalgate.server.main" in each.cmdline()]
    child.kill()
    wait_for(lambda: "restarting it" in gateway.process.log, "the gateway's restart")
    gateway = gateway.using(served.admin)
    wait_for_state(gateway, "a", "ready")
    assert_serves(gateway, tiny, model="a")


def test_a_gateway_without_a_launcher_lists_and_changes_nothing(launch):
    gateway = launch.gateway()
    assert gateway.http.get("/admin/models").json() == {"managed": False, "data": []}
    assert "was not started by `up`" in run_models(launch, gateway, "load", "a", status=1)
