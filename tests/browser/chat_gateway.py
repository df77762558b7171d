"""One gateway with a scripted worker, for the chat's tests."""

import contextlib
import sqlite3

from playwright.sync_api import expect

from tests.browser.console import Console
from tests.support.scripted_worker import ScriptedWorker

KEY, OTHER_KEY = "first-key", "second-key"


class ChatGateway:
    def __init__(self, launch):
        self.launch = launch
        self.worker = ScriptedWorker(num_blocks=4)
        launch.callback(self.worker.die)
        # The timeout is also how long a dead worker's model stays listed.
        options = {"worker": self.worker.address, "api_key": [KEY, OTHER_KEY], "recovery_timeout": 10}
        self.gateway = launch.gateway(**options).using(KEY)
        launch.callback(self.gateway.http.close)
        self.gateway.wait_whole(workers=1)

    def open(self, page, url=None, key=KEY):
        if key:
            # Quicker than the dialog. A key that is entered later stays.
            page.add_init_script(f"if (location.host) sessionStorage['petalgate.key'] ??= '\"{key}\"'")
        console = Console(page, url or self.gateway.url)
        if key:
            expect(console.picker).to_have_value("org/name")
        return console

    def begin(self, console, question, text):
        """Returns the worker's call, with the page in mid-reply."""
        console.ask(question)
        call = self.worker.next_call()
        call.say(text)
        expect(console.reply).to_have_text(text)
        return call

    def answer(self, console, question, text):
        console.ask(question)
        call = self.worker.next_call()
        call.finish(text)
        console.wait_for_end()
        return call

    def post_response(self, key=KEY, **fields):
        body = {"model": "org/name", "input": "x", "background": True, **fields}
        reply = self.gateway.http.post("/v1/responses", json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.raise_for_status().json()["id"]

    def stored(self):
        with contextlib.closing(sqlite3.connect(self.launch.folder / "data/responses.sqlite3")) as database:
            return {row[0] for row in database.execute("SELECT id FROM responses")}
