"""The file that `petalgate start` reads: options for every machine, and each process with its address."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from petalgate_common.block_ranges import format_ranges, uncovered_ranges
from petalgate_common.config.launch_settings import MAX_PROCESSES, StartSettings
from petalgate_common.config.loading import file_value, match_keys, read_toml, validate_settings
from petalgate_common.config.provision_messages import ResourceRequest
from petalgate_common.config.settings import GatewayOptions
from petalgate_common.config.values import ListenAddress, join_address, split_address
from petalgate_common.errors import StartupError

_ROLE_KEYS = {
    "gateway": {"address"},
    "worker": {"address", *ResourceRequest.model_fields} - {"blocks"},
    "node": {"address", *ResourceRequest.model_fields},
}
# The gateway's entry gives the port, and --announce says which machine this is.
_OPTIONS = StartSettings.model_fields.keys() - {"file", "port", "announce"}


class _Table(ResourceRequest):
    address: ListenAddress


class Entry(NamedTuple):
    role: str
    host: str
    # 0 where the file gives none.
    port: int
    resources: ResourceRequest


class StaticFile(NamedTuple):
    settings: StartSettings
    gateway: Entry
    processes: list[Entry]


def read_static_file(given: StartSettings) -> StaticFile:
    """The options in `given` beat those at the top of the file."""
    path = given.file
    found = match_keys(read_toml(path), _OPTIONS | _ROLE_KEYS.keys(), str(path))
    entries = {role: _entries(path, role, found.pop(role, (role, []))[1]) for role in _ROLE_KEYS}
    if len(entries["gateway"]) != 1:
        raise StartupError(f"{path}: needs exactly one [gateway], with its address")
    if not entries["worker"]:
        raise StartupError(f"{path}: needs at least one [[worker]], with its address")
    gateway = entries["gateway"][0]
    gateway = gateway._replace(port=gateway.port or GatewayOptions.model_fields["port"].default)
    processes = entries["worker"] + entries["node"]
    _check_together(path, [gateway, *processes])

    origins = {key: f"{path}: {written}" for key, (written, _) in found.items()}
    values = {key: file_value(StartSettings, key, value, origins[key]) for key, (_, value) in found.items()}
    if given.model_fields_set & {"secret", "secret_file"}:
        values = {key: value for key, value in values.items() if key not in ("secret", "secret_file")}
    values |= {key: getattr(given, key) for key in given.model_fields_set}
    return StaticFile(validate_settings(StartSettings, values, origins), gateway, processes)


def _entries(path: Path, role: str, written: Any) -> list[Entry]:
    """The entries of one role. Each is written as a table, or as an address alone."""
    entries = []
    for number, table in enumerate(written if isinstance(written, list) else [written], 1):
        where = f"{path}: {role}" if role == "gateway" else f"{path}: {role} {number}"
        if not isinstance(table, Mapping | str):
            raise StartupError(f'{where}: expected a table or an address such as "10.0.0.1", got {table!r}')
        keys = {"address": table} if isinstance(table, str) else table
        # In TOML, a key that is added at the end of the file lands in the last table.
        for key in keys:
            if key.replace("-", "_").lower() in _OPTIONS - _ROLE_KEYS[role]:
                raise StartupError(f"{where}: {key!r} belongs at the top of the file, before the first table")
        found = match_keys(keys, _ROLE_KEYS[role], where)
        origins = {"address": f"{where}: address"}
        origins |= {key: f"{where}: {name}" for key, (name, _) in found.items()}
        values = {key: file_value(_Table, key, value, origins[key]) for key, (_, value) in found.items()}
        parsed = validate_settings(_Table, values, origins)
        host, port = split_address(parsed.address, default_port=0)
        if host in ("0.0.0.0", "::"):
            raise StartupError(
                f"{where}: address: {host} names no machine; give the address that the others reach"
            )
        entries.append(Entry(role, host.lower(), port, ResourceRequest.merge(parsed)))
    return entries


def _check_together(path: Path, entries: list[Entry]) -> None:
    for (host, port), count in Counter((entry.host, entry.port) for entry in entries).items():
        if port and count > 1:
            raise StartupError(f"{path}: two entries have the address {join_address(host, port)}")
    for host, count in Counter(entry.host for entry in entries).items():
        if count > 2 * MAX_PROCESSES:
            raise StartupError(f"{path}: {host} has more than {2 * MAX_PROCESSES} entries")
    nodes = [entry for entry in entries if entry.role == "node"]
    if len({entry.resources.blocks is None for entry in nodes}) > 1:
        raise StartupError(f"{path}: give blocks to every [[node]], or to none so that each takes what fits")
    spans = [entry.resources.blocks for entry in nodes if entry.resources.blocks]
    if gaps := uncovered_ranges(spans, max((stop for _, stop in spans), default=0)):
        blocks = format_ranges(gaps)
        raise StartupError(f"{path}: no [[node]] holds blocks {blocks}; A:B means blocks A to B-1")
