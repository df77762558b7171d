import contextlib
import functools
import os
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.chat_gateway import ChatGateway
from tests.browser.console import Console
from tests.browser.relay import Relay
from tests.support.cluster import Launcher
from tests.support.models import SMOL
from tests.support.processes import ROOT
from tests.support.scripted_worker import ScriptedWorker

_WAIT_MS = 90_000
_QUIET = ["--disable-gpu", "--disable-quic", "--no-proxy-server", "--disable-background-networking"]


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "install Chromium, or name its program in CHROMIUM"
    expect.set_options(timeout=_WAIT_MS)
    with sync_playwright() as playwright:
        loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        yield playwright.chromium.launch(executable_path=program, args=[*_QUIET, loopback_only])


@pytest.fixture
def page(browser):
    """Fails its test if a script throws in any tab, or breaks the content security policy."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(_WAIT_MS)
        page, faults = context.new_page(), []
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.expose_function("violated", faults.append)
        context.add_init_script(
            "addEventListener('securitypolicyviolation', e => violated(e.violatedDirective))"
        )
        yield page
    assert not faults


@pytest.fixture(scope="session")
def site():
    """The example pages, on an origin of their own."""
    handler = functools.partial(SimpleHTTPRequestHandler, directory=ROOT / "docs/pages")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="session")
def running(session_launch, site):
    return session_launch.up(model=SMOL, workers=1, nodes=2, cors_origin=site)


@pytest.fixture(scope="session")
def key(session_launch, running):
    return session_launch.keys("create", "browser", "--admin")


@pytest.fixture(scope="session")
def swarm(running, key):
    return running.using(key)


@pytest.fixture
def console(page, swarm, key):
    return Console(page, swarm.url, key)


@pytest.fixture
def relay(swarm):
    with contextlib.closing(Relay(swarm.url)) as relay:
        yield relay


@pytest.fixture
def scripted():
    """For the words and faults that a real model does not give on demand."""
    worker = ScriptedWorker(num_blocks=4)
    yield worker
    worker.die()


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("chat")) as launch:
        yield ChatGateway(launch)


@pytest.fixture
def chat_relay(chat):
    with contextlib.closing(Relay(chat.gateway.url)) as relay:
        yield relay
