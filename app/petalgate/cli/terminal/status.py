"""`petalgate status`."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from petalgate.api.admin.cluster_status import Status
from petalgate.cli.terminal.client import ApiClient, CallError
from petalgate.cli.terminal.settings import StatusSettings
from petalgate.cli.terminal.tables import overview
from petalgate_common.process import ERROR_PREFIX

_PERIOD_SECONDS = 1
_PIPE_WIDTH = 100


def status(settings: StatusSettings) -> None:
    client = ApiClient(settings)
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    # A wrong URL or key ends even --watch.
    document, state = _fetch(client)
    if settings.watch:
        with contextlib.suppress(KeyboardInterrupt):
            if console.is_terminal and not settings.json:
                _watch_in_place(client, console, state)
            else:
                _watch_in_sequence(client, console, as_json=settings.json)
        return
    if settings.json:
        print(json.dumps(document, indent=2), flush=True)
    else:
        console.print(overview(state, console.width), crop=False)
    if not state.models:
        raise CallError("no model is served: no worker has connected")
    # A model that was unloaded is no fault while there is another.
    wanted = [model for model in state.models if model.state != "stopped"] or state.models
    if down := [model.problem for model in wanted if not model.ready]:
        raise CallError("; ".join(down))


def _fetch(client: ApiClient) -> tuple[object, Status]:
    document = client.get("/admin/status")
    return document, client.validate(Status, document)


def _polls(client: ApiClient) -> Iterator[tuple[object, Status] | CallError]:
    while True:
        try:
            yield _fetch(client)
        except CallError as error:
            yield error
        time.sleep(_PERIOD_SECONDS)


def _watch_in_place(client: ApiClient, console: Console, state: Status) -> None:
    with Live(console=console, auto_refresh=False, screen=True) as live:
        for poll in _polls(client):
            if isinstance(poll, CallError):
                heading = Text(f"{poll}. This is the last that was seen.\n", "bold red")
                before = None
            else:
                heading = Text(f"{client.url} at {time.strftime('%X')}. Ctrl-C leaves.\n", "dim")
                before, state = state, poll[1]
            live.update(Group(heading, overview(state, console.width, before, fold=True)), refresh=True)


def _watch_in_sequence(client: ApiClient, console: Console, *, as_json: bool) -> None:
    before = None
    for poll in _polls(client):
        if isinstance(poll, CallError):
            print(f"{ERROR_PREFIX}{poll}", file=sys.stderr)
        elif as_json:
            print(json.dumps(poll[0]), flush=True)
        else:
            console.print(overview(poll[1], console.width, before), "", crop=False)
            before = poll[1]
