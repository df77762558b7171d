"""`petalgate models`: asks the gateway for a change, and follows it to its end."""

import contextlib
import signal
import time
import urllib.parse
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn

from petalgate.api.admin.model_views import ManagedModel, ManagedModels, ModelOnMachine
from petalgate.cli.terminal.client import ApiClient, CallError
from petalgate.cli.terminal.escaping import one_line, printable
from petalgate.cli.terminal.listing import print_json, print_table
from petalgate.cli.terminal.model_settings import ListSettings, LoadSettings, OneModelSettings, PullSettings
from petalgate.cli.terminal.settings import ClientSettings
from petalgate_common.block_ranges import format_ranges
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError

_PATH = "/admin/models"
_POLL_SECONDS = 0.25
# The gateway may be restarting, and goes on with the work when it is back.
_AWAY_SECONDS = 30
_BUSY = ("pulling", "loading", "unloading", "removing")


def list_models(settings: ListSettings) -> None:
    models = _read(ApiClient(settings))
    if name := settings.model:
        models = [model for model in models if name in (model.id, *model.aliases)]
        if not models:
            raise CallError(f"there is no model {name!r}")
    if settings.json:
        print_json(model.model_dump() for model in models)
        return
    heading = ("MODEL", "KIND", "STATE", "CONTEXT", "MACHINE", "BLOCKS", "MEMORY", "DISK")
    print_table([heading, *(row for model in models for row in _rows(model))])
    for model in models:
        problems = [
            model.problem,
            *(each.problem and f"on {each.host}: {each.problem}" for each in model.machines),
        ]
        for problem in filter(None, problems):
            print(f"\n{one_line(model.id)}: {printable(problem)}")


def pull_model(settings: PullSettings) -> None:
    model = _change(settings, "pull")
    print(
        f"Pulled {one_line(model.id)}: {format_size(sum(each.disk_bytes for each in model.machines))} on disk."
    )


def load_model(settings: LoadSettings) -> None:
    model = _change(settings, "load")
    if model.state not in ("ready", "idle"):
        raise CallError(model.problem or f"the load of {model.id} was cancelled")
    context = f", with a context length of {model.context_length:,} tokens" if model.context_length else ""
    print(f"Loaded {one_line(model.id)}{context}.")


def unload_model(settings: OneModelSettings) -> None:
    client = ApiClient(settings)
    model = _delete(client, settings.model)
    _follow(client, model.id)
    print(f"Unloaded {one_line(model.id)}.")


def remove_model(settings: OneModelSettings) -> None:
    client = ApiClient(settings)
    before = _fetched_bytes(_read(client))
    name = _delete(client, settings.model, "&files=true").id
    if (model := _follow(client, name)) and model.problem:
        raise CallError(model.problem)
    freed = max(before - _fetched_bytes(_read(client)), 0)
    print(f"Removed {one_line(name)}, which freed {format_size(freed)}.")


def _change(settings: PullSettings, action: str) -> ManagedModel:
    client = ApiClient(settings)
    body = settings.model_dump(exclude=set(ClientSettings.model_fields), exclude_none=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    was_served = any(
        m.state in ("ready", "incomplete") and settings.model in (m.id, *m.aliases) for m in _read(client)
    )
    name = settings.model
    try:
        name = client.validate(
            ManagedModel, client.send("POST", f"{_PATH}?wait=false", body | {"action": action})
        ).id
        model = _follow(client, name)
    except KeyboardInterrupt:
        if not was_served:
            _follow(client, _delete(client, name).id)
        raise
    if not model:
        raise CallError(f"the {action} of {name} was cancelled")
    if model.state == "failed" or (model.state == "idle" and model.problem):
        if model.state == "failed":
            # The user hears of the failure here, so the list need not keep it.
            _delete(client, name)
        raise StartupError(printable(model.problem))
    return model


def _read(client: ApiClient) -> list[ManagedModel]:
    return client.validate(ManagedModels, client.get(_PATH)).data


def _delete(client: ApiClient, name: str, query: str = "") -> ManagedModel:
    # Dots are quoted too, since a client would resolve a path segment such as "..".
    path = urllib.parse.quote(name, safe="").replace(".", "%2E")
    return client.validate(ManagedModel, client.send("DELETE", f"{_PATH}/{path}?wait=false{query}"))


def _follow(client: ApiClient, name: str) -> ManagedModel | None:
    """Shows each machine's progress until nothing is being done to the model. None if it is gone from the list."""
    answered_at = time.monotonic()
    with contextlib.closing(_MachineProgress()) as progress:
        while True:
            try:
                model = next((model for model in _read(client) if model.id == name), None)
                answered_at = time.monotonic()
            except CallError:
                if time.monotonic() - answered_at > _AWAY_SECONDS:
                    raise
            else:
                if not model or model.state not in _BUSY:
                    return model
                progress.show(model)
            time.sleep(_POLL_SECONDS)


class _MachineProgress:
    """On standard error: a bar for each machine on a terminal, and otherwise a line when its state changes."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            DownloadColumn(binary_units=True),
        )
        self._bars = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._tasks: dict[str, TaskID] = {}
        self._shown: dict[str, str] = {}
        self._bars.start()

    def show(self, model: ManagedModel) -> None:
        for machine in (each for each in model.machines if each.state != "stored"):
            blocks = f" blocks {format_ranges(machine.blocks)}" if machine.blocks else ""
            text = one_line(f"{machine.host}: {machine.state}{blocks}")
            if machine.id not in self._tasks:
                self._tasks[machine.id] = self._bars.add_task(text, total=None)
            total = machine.download_bytes or None
            self._bars.update(
                self._tasks[machine.id], description=text, total=total, completed=machine.downloaded_bytes
            )
            if self._bars.disable and self._shown.get(machine.id) != text:
                self._console.print(f"{text} ({format_size(total)})" if total else text)
            self._shown[machine.id] = text

    def close(self) -> None:
        if not self._bars.disable:
            self._bars.stop()


def _rows(model: ManagedModel) -> Iterator[tuple[object, ...]]:
    name = f"{model.id} ({', '.join(model.aliases)})" if model.aliases else model.id
    first: tuple[object, ...] = (
        name,
        model.kind,
        model.state,
        f"{model.context_length:,}" if model.context_length else None,
    )
    for cells in [_machine_cells(machine) for machine in model.machines] or [(None,) * 4]:
        yield (*first, *cells)
        first = ("",) * len(first)


def _machine_cells(machine: ModelOnMachine) -> tuple[object, ...]:
    disk = format_size(machine.disk_bytes)
    if machine.state == "downloading":
        disk = f"{format_size(machine.downloaded_bytes)} of {format_size(machine.download_bytes)}"
    memory = format_size(machine.memory_bytes) if machine.memory_bytes else None
    return machine.host, format_ranges(sorted(set(machine.blocks))) or None, memory, disk


def _fetched_bytes(models: list[ManagedModel]) -> int:
    return sum(machine.fetched_bytes for model in models for machine in model.machines)
