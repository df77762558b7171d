"""The console, as a test's user works it."""

from playwright.sync_api import expect

STORY = "Tell me a long story about a lighthouse keeper."
# Notes every length that the text of an element has had.
WATCH_LENGTHS = """selector => {
    window.lengths = new Set();
    const note = () => lengths.add(document.querySelector(selector)?.textContent.length ?? 0);
    new MutationObserver(note).observe(document.body, { subtree: true, childList: true, characterData: true });
}"""


class Console:
    def __init__(self, page, url, key=None):
        self.page = page
        self.turn = page.locator(".turn").last
        self.reply = self.turn.locator(".markdown")
        self.message = page.get_by_label("Message", exact=True)
        self.picker = page.get_by_role("combobox", name="Model", exact=True)
        self.chats = page.locator("#history [data-open]")
        page.goto(url)
        if key:
            self.give_key(key)
            expect(page.get_by_role("dialog")).to_be_hidden()

    def give_key(self, key):
        self.page.get_by_label("Key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def set(self, **settings):
        for name, value in settings.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))

    def add_to_requests(self, **fields):
        """For options of the API that the console has no field for."""
        self.page.route(
            "**/v1/responses",
            lambda route: route.continue_(post_data={**route.request.post_data_json, **fields}),
        )

    def ask(self, question):
        self.message.fill(question)
        self.button("Send").click()

    def wait_for_end(self):
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def copied(self, button):
        self.page.evaluate("navigator.clipboard.writeText('')")
        self.button(button).click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def show(self, view):
        self.page.get_by_role("navigation").get_by_role("link", name=view).click()
