"""The Models and Requests views and /docs, on a cluster that `up` runs with a tiny model of each kind."""

import contextlib
import json
import re
import threading

import jsonschema
import pytest
from playwright.sync_api import expect

from tests.browser.console import Console
from tests.support import hub as stand_in
from tests.support.managed import listed
from tests.support.models import Zoo
from tests.support.pooling_models import tiny_embedder, tiny_reranker

KEY = "admin"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with contextlib.closing(stand_in.StandInHub(tmp_path_factory.mktemp("hub"))) as hub:
        yield hub


@pytest.fixture
def last_shard(monkeypatch):
    """The download of a model's last shard waits for this event. Its header is sent at once."""
    released, answer = threading.Event(), stand_in._Handler.do_GET

    def held(handler):
        if "Range" not in handler.headers and re.search(r"-(\d+)-of-\1", handler.path):
            released.wait()
        answer(handler)

    monkeypatch.setattr(stand_in._Handler, "do_GET", held)
    yield released
    released.set()


@pytest.fixture(scope="module")
def cluster(module_launch, tiny, hub):
    models = [
        tiny,
        tiny_embedder(module_launch.folder / "embed"),
        tiny_reranker(module_launch.folder / "rank"),
    ]
    gateway = module_launch.up(
        model=models, workers=1, nodes=2, api_key=KEY, env=hub.env(module_launch.folder / "hf")
    )
    gateway.wait_until(lambda status: sum(model["ready"] for model in status["models"]) == 3, "three models")
    return gateway


def closed(schema):
    """So that a field which a reply has, and its schema lacks, is an error."""
    if isinstance(schema, dict):
        more = (
            {"additionalProperties": False}
            if schema.get("type") == "object" and "properties" in schema
            else {}
        )
        return {**{key: closed(value) for key, value in schema.items()}, **more}
    return [closed(item) for item in schema] if isinstance(schema, list) else schema


def check_reply(api, method, path, status, reply):
    schema = api["paths"][path][method]["responses"][str(status)]["content"]["application/json"]["schema"]
    assert schema, f"{method} {path} does not say what it answers"
    jsonschema.validate(reply, closed({**schema, "components": api["components"]}))


def test_execute_works_on_every_route_of_the_docs_and_gives_the_shape_that_they_show(page, cluster, tiny):
    api = cluster.http.get("/openapi.json").json()
    page.goto(f"{cluster.url}/docs")
    page.evaluate("key => ui.preauthorizeApiKey('key', key)", KEY)
    routes = [(method, path) for path, methods in api["paths"].items() for method in methods]
    assert len(routes) > 20
    (ranker,) = (model["id"] for model in cluster.status()["models"] if model["kind"] == "rerank")
    given = {"model": str(tiny), "id": ranker}
    for method, path in sorted(routes, key=lambda route: route[0] == "delete"):
        block = page.locator(f'.opblock-{method}:has([data-path="{path}"])')
        # A real click waits for frames, and this page is slow to paint.
        block.locator(".opblock-summary-control").dispatch_event("click")
        block.locator(".try-out__btn").dispatch_event("click")
        for name in re.findall(r"{(\w+)}", path):
            field = block.get_by_placeholder(name, exact=True)
            field.fill(given[name])
            # Else the page takes the value only after a pause.
            field.blur()
        if (method, path) == ("post", "/admin/models"):
            # Its example downloads a model.
            block.locator("textarea").fill(json.dumps({"model": ranker}))
        with page.expect_response(lambda response: response.request.resource_type == "fetch") as answer:
            block.locator("button.execute").dispatch_event("click")
        assert answer.value.status == 200, (method, path, answer.value.text())
        if path != "/metrics":
            check_reply(api, method, path, 200, answer.value.json())
        if path == "/v1/responses":
            given["response_id"] = answer.value.json()["id"]
        block.locator(".opblock-summary-control").dispatch_event("click")


def test_the_docs_shapes_also_hold_for_calls_and_logprobs(cluster):
    api = cluster.http.get("/openapi.json").json()
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tool, messages = {"name": "f", "strict": True}, [{"role": "user", "content": "hi"}]
    function = {**tool, "parameters": schema}
    one = {"parallel_tool_calls": False, "tool_choice": "required"}
    bodies = {
        "/v1/completions": {"prompt": "hi", "echo": True, "logprobs": 2},
        "/v1/chat/completions": {"messages": messages, "logprobs": True, "top_logprobs": 2, **one}
        | {"tools": [{"type": "function", "function": function}], "max_tokens": 99},
        "/v1/responses": {"input": "hi", "tools": [{"type": "function", **function}], **one},
        "/v1/messages": {"messages": messages, "tools": [{**tool, "input_schema": schema}]}
        | {"tool_choice": {"type": "tool", "name": "f"}},
    }
    for path, body in bodies.items():
        reply = cluster.http.post(path, json={**body, "temperature": 0})
        assert '"name":"f"' in json.dumps(reply.json(), separators=(",", ":")) or "tools" not in body
        check_reply(api, "post", path, reply.status_code, reply.json())


def test_a_request_shows_its_times_and_its_slowest_hop_and_stays_open(page, cluster):
    console = Console(page, cluster.url, KEY)
    console.show("Requests")
    answer = cluster.post(prompt="hi", max_tokens=7, ignore_eos=True)
    request_id = answer.headers["x-request-id"]
    row = page.locator(".request", has_text=request_id)
    expect(row.locator("[data-label='Tokens in / out']")).to_contain_text("3 / 7")
    expect(row.locator("[data-label='First token']")).to_have_text(re.compile(r"^[\d.,]+ m?s$"))
    (listed,) = (
        each for each in cluster.http.get("/admin/requests").json()["data"] if each["id"] == request_id
    )
    slowest = max(listed["hops"], key=lambda hop: hop["seconds"])["peer_id"][-6:]
    expect(row.locator("[data-label='Slowest hop']")).to_contain_text(
        re.compile(rf"{slowest}.*\d+% of a step")
    )

    row.locator("summary").click()
    expect(row.locator("tr", has_text="slowest")).to_contain_text(slowest)
    row.get_by_text(request_id).select_text()
    cluster.post(prompt="hi", model=MARKUP)
    expect(page.locator(".request").first).to_contain_text("model_not_found")
    expect(row.locator("table")).to_be_visible()
    expect(row.locator("summary")).to_be_focused()
    assert page.evaluate("getSelection().toString()") == request_id

    console.button("API key").click()
    console.button("Forget key").click()
    expect(page.locator(".request")).to_have_count(0)
    expect(page.locator("#requests")).to_contain_text("needs an admin key")


def test_a_model_is_loaded_used_and_unloaded_and_a_refusal_shows_whole(page, cluster, hub, last_shard, tiny):
    second = f"org/{Zoo(hub.root).get('second', shard_size='200KB').name}"
    page.set_viewport_size({"width": 340, "height": 700})
    console = Console(page, f"{cluster.url}/#models", KEY)
    view, model = page.locator("#models"), page.get_by_label("Model id")
    first, card = (view.get_by_role("region", name=name, exact=True) for name in (str(tiny), second))
    expect(first.locator(".badge")).to_have_text("ready")
    expect(first).to_contain_text("context length 4,096")
    expect(first.locator("[data-label=Memory]")).to_have_text(re.compile(r"\d [KMG]iB"))

    model.fill(second)
    page.get_by_label("Short name").fill("small")
    page.get_by_label("Idle time").fill("30")
    page.keyboard.press("Enter")
    expect(card.get_by_role("progressbar")).to_have_text(re.compile(r"KiB of \d+ KiB \([1-9]\d%\)"))
    model.fill(f"/no/such/{MARKUP}")
    last_shard.set()
    expect(card.locator(".badge")).to_have_text("ready")
    expect(card).to_contain_text("short name small")
    expect(card).to_contain_text("unloads after 30 minutes idle")
    expect(model).to_be_focused()
    expect(model).to_have_value(f"/no/such/{MARKUP}")
    assert cluster.complete(model="small", prompt="a", max_tokens=1)["choices"]

    page.get_by_label("Short name").clear()
    view.get_by_role("button", name="Pull only").click()
    expect(view.locator(".refusal")).to_contain_text(MARKUP)
    assert view.locator(".refusal").text_content() == listed(cluster)[model.input_value()]["problem"]
    assert not view.evaluate("view => view.scrollWidth > view.clientWidth")

    card.get_by_role("button", name="Unload").click()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert cluster.complete(model="small", prompt="a", max_tokens=1)["choices"]
    for action in ("Unload", "Remove files"):
        card.get_by_role("button", name=action).click()
        expect(page.get_by_role("dialog")).to_contain_text(second)
        page.get_by_role("dialog").get_by_role("button", name=action).click()
    expect(card).to_have_count(0)
    assert second not in listed(cluster)
    for button in (view.get_by_role("button", name="Dismiss"), console.button("Dismiss")):
        button.click()
    expect(view.locator(".refusal")).to_have_count(0)
    console.show("Swarm")
    expect(page.locator(".events li", has_text=f"({second}) stopped")).to_be_visible()
    expect(page.locator("#health")).to_have_text("Ready")
    assert "lost" not in page.locator("#board").inner_text().lower()
