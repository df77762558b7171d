"""The gateway's state as a block map and tables. Every cell is `Text`, so no peer's text is read as markup."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from petalgate.api.admin.cluster_status import ModelStatus, NodeStatus, Status, WorkerStatus
from petalgate.cli.terminal.escaping import one_line
from petalgate_common.block_ranges import format_ranges

_EVENTS = 8
_LABEL_WIDTH = 24
_MAX_COLUMNS_PER_BLOCK = 4
_STATE_STYLES = {"ready": "green", "draining": "yellow", "connecting": "yellow", "stopped": "dim"}
_MODEL_STYLES = {"serving": "green", "shutting_down": "yellow", "stopped": "dim", "unavailable": "bold red"}


def overview(status: Status, width: int, before: Status | None = None, *, fold: bool = False) -> Group:
    """With `before`, it also gives the rate since then. `fold` is for a screen that would crop long lines."""
    parts: list[RenderableType] = [Text("The gateway is shutting down.\n", "yellow")] * status.draining
    for model in status.models:
        parts += _model(model, status, width, fold)
        parts += _spaced(
            _nodes(node for node in status.nodes if node.model == model.id),
            _workers(worker for worker in status.workers if worker.model == model.id),
        )
    served = {model.id for model in status.models}
    others = _spaced(
        _nodes(node for node in status.nodes if node.model not in served),
        _workers(worker for worker in status.workers if worker.model not in served),
    )
    parts += [Text("No model yet", "bold"), *others] if others and served else others
    parts += _spaced(_processes(status))
    for event in status.events[-_EVENTS:]:
        when = time.strftime("%b %d %X", time.localtime(event.time))
        style = "red" if event.kind.endswith("lost") else ""
        parts.append(Text.assemble((when, "dim"), "  ", _text(event.text, style)))
    load = f"Requests: {status.totals.requests:,} so far, {status.queued} queued"
    if before and status.time > before.time and status.totals.requests >= before.totals.requests:
        tokens = status.totals.completion_tokens - before.totals.completion_tokens
        load += f". Tokens/s: {tokens / (status.time - before.time):.1f}"
    return Group(*parts, *[""] * bool(status.events), Text(load))


def _model(model: ModelStatus, status: Status, width: int, fold: bool) -> Iterator[RenderableType]:
    phase = model.state or ("serving" if model.ready else "unavailable")
    state = _text(phase.replace("_", " "), _MODEL_STYLES[phase])
    context = f"  context length {model.window:,}" if model.ready else ""
    yield Text.assemble(
        _text(model.id, "bold"), f"  {model.num_blocks} blocks  ", state, context, f"  {model.kind} model"
    )
    spans = [(_node_name(n), n.blocks, "━", "magenta") for n in status.nodes if n.model == model.id]
    spans += [
        (f"worker {worker.id}", (0, model.num_blocks), "━", "magenta")
        for worker in status.workers
        if worker.model == model.id and worker.local and worker.state == "ready"
    ]
    spans += [("missing", gap.blocks, "x", "bold red") for gap in model.gaps]
    available = max(width - _LABEL_WIDTH - len("  000:000  "), 1)
    blocks = max(model.num_blocks, 1)
    columns = blocks * min(available // blocks, _MAX_COLUMNS_PER_BLOCK) or available
    grid = Table.grid(padding=(0, 2))
    grid.add_column(max_width=_LABEL_WIDTH, no_wrap=True)
    for label, (start, end), mark, style in sorted(spans, key=lambda span: span[1]):
        # Rounded outwards, so that even one block shows.
        left, right = start * columns // blocks, min(-(-end * columns // blocks), columns)
        before, after = ("·" * left, "dim"), ("·" * (columns - right), "dim")
        bar = Text.assemble(before, (mark * (right - left), style), after)
        grid.add_row(_text(label), bar, _text(f"{start}:{end}"))
    yield grid
    if model.problem and not model.gaps and phase != "stopped":
        yield _text(model.problem, "red")
    for gap in model.gaps:
        yield Text(f"To fill blocks {format_ranges([gap.blocks])}, run")
        # A line that rich broke could not be pasted.
        command = f"  {one_line(gap.command)}"
        yield Text(command, "bold", no_wrap=not fold, overflow="fold" if fold else "ignore")
        if gap.note:
            yield _text(gap.note, "dim")
    yield ""


def _nodes(nodes: Iterable[NodeStatus]) -> Table:
    table = _table("Node", "Blocks", "Active", "KV tokens", "Step", "Round trip")
    for node in nodes:
        cells = (
            _node_name(node) + " (stock)" * node.stock + " (draining)" * node.draining,
            format_ranges([node.blocks]),
            str(node.active),
            f"{node.kv_used_tokens:,} / {node.kv_capacity_tokens:,}" if node.kv_capacity_tokens else "-",
            _milliseconds(node.step_seconds),
            _milliseconds(node.round_trip_seconds),
        )
        table.add_row(*map(_text, cells))
    return table


def _workers(workers: Iterable[WorkerStatus]) -> Table:
    table = _table("Worker", "State", "Active", "Waiting", "Address")
    for worker in workers:
        phase = "stopped" if worker.stopped else worker.state
        state = _text(phase, _STATE_STYLES.get(phase, "red"))
        cells = f"{worker.active} / {worker.max_active}", str(worker.waiting), worker.address
        table.add_row(_text(worker.id or "-"), state, *map(_text, cells))
    return table


def _processes(status: Status) -> Table:
    """A process of the first release, and a stock server, report none of these."""
    table = _table("Process", "Version", "Device", "Kernels")
    table.add_row(*map(_text, ("gateway", status.version or "-", "-", "-")))
    processes: list[tuple[str, NodeStatus | WorkerStatus]] = [
        (_node_name(node), node) for node in status.nodes
    ]
    for name, each in processes + [(worker.id, worker) for worker in status.workers if worker.id]:
        differs = each.version and status.version and each.version != status.version
        version = _text(each.version or "-", "yellow" if differs else "")
        kernels = _text(", ".join(each.kernels) or "-")
        if each.kernels_left_out:
            kernels += _text(f"; left out: {', '.join(each.kernels_left_out)}", "yellow")
        table.add_row(
            _text(name), version, _text(each.device.removesuffix(", quantize none") or "-"), kernels
        )
    return table


def _spaced(*tables: Table) -> list[RenderableType]:
    return [part for table in tables if table.rows for part in (table, Text())]


def _table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)


def _node_name(node: NodeStatus) -> str:
    # Peer ids begin alike.
    return f"{node.peer_id[-6:]} {node.host}".strip()


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms" if seconds else "-"


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)
