"""The swarm view, against a real swarm."""

import os
import re
import signal

from playwright.sync_api import expect

from tests.browser.console import STORY


def test_a_killed_node_turns_up_on_the_map_and_the_reply_goes_on(console, swarm, running):
    page, victim = console.page, swarm.status()["nodes"][1]
    start, end = victim["blocks"]
    console.add_to_requests(ignore_eos=True)
    console.ask(STORY)
    console.show("Swarm")
    expect(page.locator(".bar.busy")).to_have_count(2)
    expect(page.locator(".cells .held")).to_have_count(end)
    expect(page.locator(".chart", has_text="Tokens per second").locator(".value")).to_have_text(
        re.compile("^[1-9]")
    )

    # Else `up` could fill the gap before the page has been read.
    swarm.process.signal(signal.SIGSTOP)
    try:
        os.kill(victim["pid"], signal.SIGKILL)
        row = page.locator(".map-row", has_text=victim["peer_id"][-6:])
        expect(row.locator(".bar.lost")).to_contain_text(f"{start}:{end}")
        expect(page.locator(".cells .missing")).to_have_count(end - start)
        assert re.match(rf"petalgate .*--blocks {start}:{end}", console.copied("Copy"))
        expect(page.locator(".gaps")).to_contain_text(f"The cluster secret is in {running.secret_file}")
        expect(page.locator("#health")).to_have_text("Unavailable")
        expect(page.locator(".events .bad")).to_contain_text(f"{start}:{end}")
    finally:
        swarm.process.signal(signal.SIGCONT)

    # `up` starts another.
    expect(page.locator(".cells .held")).to_have_count(end)
    expect(page.locator(".bar.busy")).to_have_count(2)
    expect(page.locator(".bar")).to_have_count(2)
    console.show("Chat")
    console.button("Stop").click()
    expect(console.turn).to_contain_text("Stopped")
    swarm.wait_whole(workers=1, nodes=2)


def test_both_views_fit_a_phone_in_both_themes(console):
    page = console.page
    page.set_viewport_size({"width": 340, "height": 640})
    console.button("Settings").click()
    console.set(max_tokens=4)
    console.button("Done").click()
    console.ask("x" * 200)
    console.wait_for_end()
    too_wide = (
        "[...document.querySelectorAll('html, #scroller, #swarm')].some(e => e.scrollWidth > e.clientWidth)"
    )
    assert not page.evaluate(too_wide)
    console.show("Swarm")
    expect(page.get_by_role("region", name="Nodes")).to_be_visible()
    assert not page.evaluate(too_wide)

    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    console.button("Switch between light and dark").click()
    page.reload()
    dark = page.evaluate(background)
    console.button("Switch between light and dark").click()
    assert page.evaluate(background) == light != dark
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) == dark
