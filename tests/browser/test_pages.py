"""The example pages of the docs, from another origin."""

import pytest
from playwright.sync_api import expect

from tests.browser.console import STORY, WATCH_LENGTHS

PAGES = ["fetch.html", "eventsource.html"]


def shorten(route, **limit):
    route.continue_(post_data={**route.request.post_data_json, "temperature": 0, **limit})


def ask(page, url, gateway, key):
    page.goto(url)
    page.evaluate(WATCH_LENGTHS, "#reply")
    for label, value in {"Gateway": gateway, "Key": key, "Question": STORY}.items():
        page.get_by_label(label).fill(value)
    page.get_by_role("button").click()


def test_the_fetch_page_streams(page, site, swarm, key):
    ask(page, f"{site}/fetch.html", swarm.url, key)
    expect(page.get_by_role("status")).to_have_text("Done")
    assert page.evaluate("lengths.size") > 4


@pytest.mark.parametrize("name", PAGES)
def test_each_url_that_up_prints_will_do(page, site, swarm, key, name):
    page.route("**/v1/*/completions", lambda route: shorten(route, max_tokens=2))
    page.route("**/v1/responses", lambda route: shorten(route, max_output_tokens=2))
    banner = swarm.process.wait_for_log(r"ready at (\S+) \(console: (\S+), API docs: (\S+)\)")
    for url in banner.groups():
        ask(page, f"{site}/{name}", url, key)
        expect(page.get_by_role("status")).to_have_text("Done")


def test_an_earlier_reply_does_not_hide_a_failure(page, site, swarm, relay, key):
    page.route("**/v1/responses", lambda route: shorten(route, max_output_tokens=8))
    relay.stall_next_reply()
    ask(page, f"{site}/eventsource.html", relay.url, key)
    expect(page.locator("#reply")).not_to_be_empty()
    page.get_by_label("Key").fill("wrong")
    with page.expect_event("requestfailed", lambda request: "stream=true" in request.url):
        page.get_by_role("button").click()
    expect(page.get_by_role("status")).to_contain_text("Failed")
    expect(page.locator("#reply")).to_be_empty()
    assert page.evaluate("sessionStorage.replyUrl") is None


@pytest.mark.parametrize("name", PAGES)
def test_a_wrong_key_address_or_origin_is_explained(page, site, swarm, key, name):
    other_site = site.replace("127.0.0.1", "localhost")
    for origin, gateway, given, reason in [
        (site, swarm.url, "wrong", "key"),
        (site, swarm.url.removeprefix("http://"), key, "must start with http://"),
        (site, site, key, "Is that a gateway?"),
        (other_site, swarm.url, key, f"--cors-origin {other_site}"),
    ]:
        ask(page, f"{origin}/{name}", gateway, given)
        expect(page.get_by_role("status")).to_contain_text(reason)


def test_the_eventsource_page_resumes_after_a_cut_and_a_reload(page, site, swarm, relay, key):
    # A sampled story might have no text.
    page.route(
        "**/v1/responses",
        lambda route: route.continue_(post_data={**route.request.post_data_json, "temperature": 0}),
    )
    relay.stall_next_reply()
    ask(page, f"{site}/eventsource.html", relay.url, key)
    expect(page.locator("#reply")).not_to_be_empty()
    with relay.cut():
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
    expect(page.get_by_role("status")).to_have_text("Done")
    assert b"last-event-id: " in relay.requests.lower()
    url = page.evaluate("sessionStorage.replyUrl")
    assert key not in url
    whole = swarm.http.get(url.partition("?")[0]).json()["output"][0]["content"][0]["text"]
    assert page.locator("#reply").text_content() == whole
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Done")
    assert page.locator("#reply").text_content() == whole
