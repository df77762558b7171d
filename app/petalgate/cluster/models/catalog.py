"""The stored set of models, `models.json` in the folder of the gateway's machine.

`up` or `start` writes it before it starts the gateway. From then on only the gateway does.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from petalgate_common.cluster.model_messages import MAX_MODELS, ModelKind, ModelOptions, model_key
from petalgate_common.config.values import Span
from petalgate_common.errors import StartupError
from petalgate_common.files import StoredRecord, read_record, write_private

# planning -> loading -> loaded -> draining -> stopping -> `CatalogEntry.after_stop`
Step = Literal[
    "planning", "loading", "loaded", "draining", "stopping", "pulling", "removing", "idle", "unloaded"
]
UNFINISHED: tuple[Step, ...] = ("planning", "loading", "pulling")


class CatalogEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: str
    step: Step
    # Its place among the --model options of the last start. None if it was loaded while the cluster ran.
    flag_index: int | None = None
    aliases: tuple[str, ...] = ()
    options: ModelOptions = ModelOptions()
    # In place of --idle-timeout; 0 for never.
    idle_timeout: float | None = None
    # See `ModelOrder.run`. It is empty until a model of the --model options is first unloaded.
    run: str = ""
    # Where an unload leads, and where a load or a pull does if it fails.
    after_stop: Literal["idle", "unloaded", "removing"] = "unloaded"
    # Why the last load, pull or removal failed.
    problem: str = ""
    kind: ModelKind | None = None
    weight_bytes: int = 0
    # When it was last served.
    context_length: int = 0
    # By machine, the blocks that the plan gave it. One with None runs only workers.
    planned: dict[str, Span | None] = {}
    # The machines that the plan did without.
    unused: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return "" if self.flag_index == 0 else model_key(self.model)

    def idle_seconds(self, default: float | None) -> float | None:
        return default if self.idle_timeout is None else self.idle_timeout or None

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)


class _Catalog(StoredRecord):
    # In the order in which they were loaded.
    models: tuple[CatalogEntry, ...] = ()


def read_catalog(path: Path) -> list[CatalogEntry]:
    return list((read_record(path, _Catalog) or _Catalog()).models)


def write_catalog(path: Path, entries: Iterable[CatalogEntry]) -> None:
    write_private(path, _Catalog(models=tuple(entries)).model_dump_json())


def at_start(
    stored: Sequence[CatalogEntry], flags: Sequence[str], options: ModelOptions
) -> list[CatalogEntry]:
    """The set of models after a start with these --model options.

    A load that the last run left unfinished is undone. A model that was only named by an option goes with it. One
    that an admin unloaded stays so, unless the options have changed or nothing else would be served.
    """
    before = {entry.model: _interrupted(entry) for entry in stored}
    others = [each for each in before.values() if each.flag_index is None and each.model not in flags]
    same_flags = [entry.model for entry in stored if entry.flag_index is not None] == list(flags)
    keep_unloaded = same_flags and any(_outcome(entry) in ("loaded", "idle") for entry in before.values())
    named = []
    for index, model in enumerate(flags):
        entry = before.get(model) or CatalogEntry(model=model, step="loaded")
        if not (keep_unloaded and (entry.step == "loaded" or _outcome(entry) == "unloaded")):
            kept = entry.model_dump(include={"aliases", "idle_timeout", "kind", "weight_bytes"})
            entry = CatalogEntry(model=model, step="loaded", **kept)
        # The first model reads the options itself. One that was loaded again has those of that load.
        own = entry.options if entry.run or not index else options
        named.append(entry.changed(flag_index=index, options=own))
    others = [each.changed(aliases=tuple(a for a in each.aliases if a not in flags)) for each in others]
    if len(named) + len(others) > MAX_MODELS:
        raise StartupError(f"a cluster has at most {MAX_MODELS} models, unloaded ones included")
    return [*named, *others]


def _interrupted(entry: CatalogEntry) -> CatalogEntry:
    if entry.step == "draining":
        return entry.changed(step="stopping")
    if entry.step not in UNFINISHED:
        return entry
    work = "pull" if entry.step == "pulling" else "load"
    return entry.changed(step="stopping", problem=f"its {work} was interrupted by a restart, and undone")


def _outcome(entry: CatalogEntry) -> Step:
    step = entry.after_stop if entry.step == "stopping" else entry.step
    return "unloaded" if step == "removing" else step
