"""A supervised process, with a few lines of Python as its role."""

import asyncio
import sys

import pytest

from petalgate.launch.supervisor import child, spawner
from petalgate.launch.supervisor.log_mux import LogMux
from petalgate_common.config.settings import Settings
from petalgate_common.errors import StartupError

FAILING_ROLE = """
from petalgate_common.errors import StartupError
from petalgate_common.process import run_role

def main():
    raise StartupError("no\\nroom")

run_role(main, "info")
"""


@pytest.fixture
def supervised(tmp_path, monkeypatch):
    def supervised(script, *arguments):
        command = ["/bin/sh", "-c", script, *arguments]
        monkeypatch.setattr(spawner, "role_command", lambda _: command)
        return child.SupervisedProcess(
            "node-0", "node", Settings(), tmp_path, LogMux("up", "text"), remote=False
        )

    return supervised


def test_a_startup_error_arrives_whatever_is_printed_after_it(supervised, capsys):
    process = supervised('"$0" -c "$1"; echo goodbye; exit 1', sys.executable, FAILING_ROLE)
    with pytest.raises(StartupError, match=r"^no room$"):
        asyncio.run(process.supervise(may_restart=lambda: False))
    assert process.log_path.read_text() == "goodbye\nerror: no room\n"
    assert capsys.readouterr().err == "node-0    | goodbye\n"


def test_a_log_line_that_looks_like_an_error_is_not_the_cause(supervised, monkeypatch):
    monkeypatch.setattr(child, "_FIRST_BACKOFF_SECONDS", 0)
    process = supervised("echo 'error: from a library'; kill -KILL $$")
    with pytest.raises(StartupError, match="5 times in a row: was killed by SIGKILL"):
        asyncio.run(process.supervise(may_restart=lambda: False))


def test_a_stop_does_not_wait_for_the_backoff(supervised, monkeypatch):
    monkeypatch.setattr(child, "_FIRST_BACKOFF_SECONDS", 600)
    process = supervised("exit 1")
    # The restart is logged just before the backoff.
    monkeypatch.setattr(LogMux, "info", lambda *_: asyncio.get_running_loop().call_soon(process.stop))
    asyncio.run(asyncio.wait_for(process.supervise(may_restart=lambda: True), 30))
    assert process.pid is None
