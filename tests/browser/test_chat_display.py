"""How replies show, where the focus goes, and how the page fits a phone."""

from playwright.sync_api import expect

from tests.browser.chat_gateway import KEY

TOO_WIDE = """[...document.querySelectorAll('html, .top, .top nav, #scroller, #composer, dialog, aside')]
    .filter(element => element.scrollWidth > element.clientWidth).map(element => element.id || element.tagName)"""
LONG = "line\n\n" * 80


def test_nothing_that_the_model_wrote_disappears_and_there_is_a_raw_view(page, chat):
    console = chat.open(page)
    lines = ["2*3*4 = 24", "__init__", r"\[ E = mc^2 \]"]
    chat.answer(console, "one", text := "\n\n".join([*lines, "**bold**"]))
    expect(console.reply.locator("p")).to_have_text([*lines, "bold"])
    console.button("Raw").click()
    assert console.turn.locator(".raw").inner_text() == text
    expect(console.reply).to_be_hidden()
    console.button("Raw").click()
    expect(console.reply.locator("strong")).to_be_visible()


def test_enter_on_a_starter_or_on_retry_moves_the_focus_to_the_message_box(page, chat):
    console = chat.open(page)
    for name in ("Why is the sky blue?", "Retry"):
        console.button(name).press("Enter")
        expect(console.message).to_be_focused()
        chat.worker.next_call().finish("Because")
        console.wait_for_end()


def test_a_right_to_left_list_or_quote_begins_on_the_right(page, chat):
    console = chat.open(page)
    chat.answer(console, "one", "- שלום\n  1. עולם\n\n> مرحبا\n\n1. English")
    blocks = console.reply.locator("ul, ol, blockquote")
    expect(blocks).to_have_count(4)
    sides = blocks.evaluate_all(
        """blocks => blocks.map(getComputedStyle).map(
            style => [style.direction, parseFloat(style.paddingRight) > parseFloat(style.paddingLeft)])"""
    )
    assert sides == [["rtl", True]] * 3 + [["ltr", False]]


def test_the_page_fits_320_pixels_with_and_without_a_key(page, chat):
    page.set_viewport_size({"width": 320, "height": 568})
    console = chat.open(page, key=None)
    expect(page.locator("#health")).to_have_text("Key needed")
    assert not page.evaluate(TOO_WIDE)
    console.give_key(KEY)
    expect(console.picker).to_have_value("org/name")
    chat.answer(console, "x" * 200, f"{'y' * 200}\n\n```\n{'z' * 200}\n```")
    expect(console.reply.locator(".code")).to_be_visible()
    for panel in ("Chats", "Settings"):
        console.button(panel).click()
        assert not page.evaluate(TOO_WIDE)
        console.button("Done").click()


def test_page_up_and_down_scroll_each_view(page, chat):
    page.set_viewport_size({"width": 700, "height": 400})
    console = chat.open(page)
    chat.answer(console, "one", LONG)
    expect(console.reply.locator("p")).to_have_count(80)
    expect(console.button("Retry")).to_be_in_viewport()
    console.message.press("PageUp")
    expect(console.button("Retry")).not_to_be_in_viewport()
    console.show("Swarm")
    expect(page.get_by_role("heading", name="org/name")).to_be_visible()
    # From the view, which the tab has focused, and from the header.
    page.keyboard.press("PageDown")
    page.wait_for_function("() => document.getElementById('swarm').scrollTop > 0")
    page.reload()
    expect(page.get_by_role("heading", name="org/name")).to_be_visible()
    page.locator("#theme").press("PageDown")
    page.wait_for_function("() => document.getElementById('swarm').scrollTop > 0")
