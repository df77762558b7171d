"""The file that `petalgate start` reads: options for every machine, and each process with its address."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from petalgate.options import file_value, match_keys, read_toml, validate
from petalgate_proto.launching import MAX_PROCESSES, StartSettings, Wish
from petalgate_proto.process import StartupError
from petalgate_proto.settings import GatewayOptions
from petalgate_proto.values import ListenAddress, join_address, split_address

_ROLE_KEYS = {
    "gateway": {"address"},
    "worker": {"address", *Wish.model_fields} - {"blocks"},
    "node": {"address", *Wish.model_fields},
}
# The gateway's entry gives the port, and --announce says which machine this is.
_OPTIONS = StartSettings.model_fields.keys() - {"file", "port", "announce"}


class _Table(Wish):
    address: ListenAddress


class Entry(NamedTuple):
    role: str
    host: str
    # 0 where the file gives none.
    port: int
    wish: Wish


class StaticFile(NamedTuple):
    settings: StartSettings
    gateway: Entry
    processes: list[Entry]


def read_static(given: StartSettings) -> StaticFile:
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
    return StaticFile(validate(StartSettings, values, origins), gateway, processes)


def _entries(path: Path, role: str, written: Any) -> list[Entry]:
    """Each is a table, or an address alone."""
    entries = []
    for number, table in enumerate(written if isinstance(written, list) else [written], 1):
        where = f"{path}: {role}" if role == "gateway" else f"{path}: {role} {number}"
        if not isinstance(table, Mapping | str):
            raise StartupError(f'{where}: expected a table or an address such as "10.0.0.1", got {table!r}')
        if not isinstance(table, str):
            _refuse_stray_options(table, _ROLE_KEYS[role], where)
        found = match_keys({"address": table} if isinstance(table, str) else table, _ROLE_KEYS[role], where)
        origins = {"address": f"{where}: address"} | {
            key: f"{where}: {name}" for key, (name, _) in found.items()
        }
        values = {key: file_value(_Table, key, value, origins[key]) for key, (_, value) in found.items()}
        parsed = validate(_Table, values, origins)
        host, port = split_address(parsed.address, default_port=0)
        if host in ("0.0.0.0", "::"):
            raise StartupError(
                f"{where}: address: {host} names no machine; give the address that the others reach"
            )
        entries.append(Entry(role, host.lower(), port, Wish(**parsed.model_dump(exclude={"address"}))))
    return entries


def _refuse_stray_options(table: Mapping[str, Any], allowed: set[str], where: str) -> None:
    # In TOML, a key that is added at the end of the file lands in the last table.
    for written in table:
        if written.replace("-", "_").lower() in _OPTIONS - allowed:
            raise StartupError(f"{where}: {written!r} belongs at the top of the file, before the first table")


def _check_together(path: Path, entries: list[Entry]) -> None:
    for host, group in itertools.groupby(
        sorted(entries, key=lambda entry: entry.host), lambda entry: entry.host
    ):
        own = list(group)
        ports = sorted(entry.port for entry in own if entry.port)
        if twice := [port for port, following in itertools.pairwise(ports) if port == following]:
            raise StartupError(f"{path}: two entries have the address {join_address(host, twice[0])}")
        if len(own) > 2 * MAX_PROCESSES:
            raise StartupError(f"{path}: {host} has more than {2 * MAX_PROCESSES} entries")
    nodes = [entry for entry in entries if entry.role == "node"]
    if len({entry.wish.blocks is None for entry in nodes}) > 1:
        raise StartupError(f"{path}: give blocks to every [[node]], or to none so that each takes what fits")
    reached = 0
    for start, stop in sorted(entry.wish.blocks for entry in nodes if entry.wish.blocks):
        if start > reached:
            raise StartupError(
                f"{path}: no [[node]] holds blocks {reached}:{start}; A:B means blocks A to B-1"
            )
        reached = max(reached, stop)
