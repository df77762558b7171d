"""Fills a machine's store from local copies, the other machines or the hub."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import filelock

from petalgate_common.cluster.gateway_client import GatewayClient
from petalgate_common.cluster.messages import FILE_SERVER, MachineInfo, MachineList
from petalgate_common.config.provision_messages import JoinParams
from petalgate_common.config.values import format_size, join_address
from petalgate_common.errors import StartupError
from petalgate_common.files import writing
from petalgate_common.model_store.download_log import record_file
from petalgate_common.model_store.gguf_shards import INDEX, GgufPart, add_whole_file, read_index
from petalgate_common.model_store.gguf_variants import gguf_files_at, split_variant
from petalgate_common.model_store.store import FileInfo, ModelStore
from petalgate_common.model_store.transfer import PeerClient, SourceError
from petalgate_common.security.secret import Secret

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 8
_HEARTBEAT_POLL_SECONDS = 0.25


class Hub(Protocol):
    """The model's commit on the hub. `part` is the GGUF file that has the named shard, or that the name stands for."""

    def cached(self, name: str, part: GgufPart | None) -> Path | None: ...

    def download(self, name: str, part: GgufPart | None, *, force: bool) -> Path:
        """With `force`, a cached copy is replaced. Raises `StartupError`."""


class _ClusterChangedError(StartupError):
    """The gateway serves another config now, so a retry cannot succeed."""


class ModelDownloader:
    """Gets the files of a store's manifest. It lives in a `prepare` or `fetch` process, on the main thread.

    `hub` is None for a model from a folder. Without `params` that name a gateway, no other machine is asked.
    """

    def __init__(
        self,
        store: ModelStore,
        hub: Hub | None,
        params: JoinParams | None = None,
        secret: Secret | None = None,
    ) -> None:
        self._store, self._manifest, self._hub, self._params = store, store.manifest(), hub, params
        self.gateway: GatewayClient | None = None
        if params and params.gateway and secret:
            self.gateway = GatewayClient(params.gateway, secret, params.tls_ca, model_key=params.model_key)
        self._verified: set[str] = set()
        # Kept, since a machine without internet would wait out a timeout for every file.
        self._hub_failure = ""

    def add_local_copy(self, copy: Path | None) -> None:
        """Links to the files of --model-folder. Without one, the path that the model's name stands for is tried."""
        if INDEX in self._manifest.texts:
            self._add_gguf_copy(copy)
            return
        if copy and not copy.is_dir():
            raise StartupError(f"there is no folder {copy}; check --model-folder")
        folder, shards = copy or Path(self._manifest.model).expanduser(), self._manifest.shards
        found = {name: info for name, info in self._manifest.files.items() if (folder / name).is_file()}
        if copy and not found.keys() & shards.keys() and any(copy.glob("*.safetensors")):
            raise self._other_weights(copy, "none of its files has a name that the cluster's have")
        machines = self.retry(self._machines) if None in found.values() else []
        for name, listed in found.items():
            if (info := listed or _reported(name, machines)) or copy:
                added = self._add(name, folder / name, info)
                if copy and not added and name in shards:
                    raise self._other_weights(copy, f"{name} has another SHA-256")

    def fetch(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._verified):
            self.retry(partial(self._fetch, name))

    def fetch_from_hub(self, name: str) -> None:
        """On behalf of another machine, which gets the error's message as this machine's cause."""
        if not self._add_from_disk(name):
            self._from_hub(name, self._manifest.files[name])

    def retry(self, attempt: Callable[[], _T]) -> _T:
        """Retries with backoff if `params.patient`: after a power cut, this machine may start before the others."""
        logged, pause = "", _RETRY_SECONDS
        while True:
            try:
                return attempt()
            except StartupError as error:
                if isinstance(error, _ClusterChangedError) or not (self._params and self._params.patient):
                    raise
                if logged != (logged := str(error)):
                    _log.warning("waiting: %s", logged)
            time.sleep(pause)
            if (pause := min(2 * pause, _MAX_RETRY_SECONDS)) == _MAX_RETRY_SECONDS:
                # The network may have come up after this process did.
                self._hub_failure = ""

    def _add_gguf_copy(self, copy: Path | None) -> None:
        if copy and not copy.exists():
            raise StartupError(f"there is no file or folder {copy}; check --model-folder")
        self.fetch([INDEX])
        parts = read_index(self._store.folder).parts
        offered = gguf_files_at(copy or Path(split_variant(self._manifest.model)[0]).expanduser())
        used = False
        for part in parts:
            others = [self._store.folder / part.file_key, self._in_hub_cache(part.file_key, part)]
            if found := add_whole_file(self._store, part, [*offered, *filter(None, others)]):
                self._verified.update(part.shards)
                record_file((self._store.folder / part.file_key).resolve(), fetched=False)
            used |= found in offered
        if copy and offered and not used:
            raise self._other_weights(copy, f"no file there has the SHA-256 of {parts[0].name}")

    def _fetch(self, name: str) -> None:
        if self._add_from_disk(name):
            return
        machines = self._machines()
        info = self._manifest.files[name] or _reported(name, machines)
        holders = [machine for machine in machines if info and machine.files.get(name) == info]
        # Last, a machine that can reach the hub is asked to get the file for this one.
        relays = [machine for machine in machines if self._hub and machine not in holders]
        causes = ["no other machine holds it"] if self.gateway and not holders else []
        for source in (*holders, None, *relays):
            try:
                if source is None:
                    self._from_hub(name, info)
                elif info := info or self._await_hash(source, name):
                    self._from_peer(self._peer(source), name, info)
            except SourceError as error:
                causes.append(str(error))
            if name in self._verified:
                return
        raise StartupError(
            f"cannot get {name} of {self._manifest.model}: {'; '.join(causes)}. "
            "Give a folder that has it as --model-folder, or hold other --blocks here"
        )

    def _add_from_disk(self, name: str) -> bool:
        if info := self._manifest.files[name] or self._store.lookup(name):
            # The first two are links whose targets name the hash, so the file need not be read.
            cached = self._in_hub_cache(name, self._gguf_part(name))
            paths = self._store.folder / name, cached, self._store.blobs / info.sha256
            if any(path and self._add(name, path, info) for path in paths):
                return True
        self._store.drop(name)
        return False

    def _from_hub(self, name: str, info: FileInfo | None) -> None:
        if name == INDEX:
            raise SourceError("it is not on the hub")
        if not self._hub or self._hub_failure:
            raise SourceError(self._hub_failure or "the model came from a folder")
        part = self._gguf_part(name)
        try:
            # Where the hash is known, a cached copy has already failed its check.
            path = self._hub.download(name, part, force=bool(info and self._in_hub_cache(name, part)))
        except StartupError as error:
            self._hub_failure = str(error)
            raise SourceError(self._hub_failure) from error
        if not self._add(name, path, info):
            if part:
                path.unlink()
            raise SourceError("the hub's copy has another SHA-256")

    def _from_peer(self, peer: PeerClient, name: str, info: FileInfo) -> None:
        blob = self._store.blobs / info.sha256
        _log.info("getting %s (%s) from %s", name, format_size(info.size), peer.address)
        record_file(blob, fetched=True)
        with writing(blob):
            blob.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Another command on this machine may be after the same file.
            with filelock.FileLock(blob.with_name(".lock")):
                if not self._add(name, blob, info):
                    peer.download(name, info, blob)
                    self._store.put(name, info.sha256, blob)
        self._verified.add(name)

    def _await_hash(self, machine: MachineInfo, name: str) -> FileInfo | None:
        """The hub has no hash of a GGUF shard, so the machine that gets it from there reports one."""
        if not self._gguf_part(name):
            return None
        while not (info := _reported(name, machines := self._machines())):
            if machine.id not in {other.id for other in machines}:
                raise SourceError(f"{self._peer(machine).address} has left the cluster")
            self._peer(machine).prefetch(name)
            time.sleep(_HEARTBEAT_POLL_SECONDS)
        return info

    def _add(self, name: str, path: Path, info: FileInfo | None) -> bool:
        if added := self._store.put_if_matches(name, path, info):
            self._verified.add(name)
            held = (self._store.folder / name).resolve()
            record_file(held, fetched=held.parent == self._store.blobs.resolve())
        return added

    def _in_hub_cache(self, name: str, part: GgufPart | None) -> Path | None:
        return self._hub.cached(name, part) if self._hub else None

    def _gguf_part(self, name: str) -> GgufPart | None:
        is_shard = name != INDEX and INDEX in self._manifest.texts
        return read_index(self._store.folder).part_with(name) if is_shard else None

    def _machines(self) -> list[MachineInfo]:
        """The other machines that serve files, the gateway's first."""
        if not (self.gateway and (params := self._params)):
            return []
        listing = self.gateway.request("GET", "/cluster/machines", MachineList)
        if listing.card_digest not in (None, params.card_digest):
            raise _ClusterChangedError("the cluster has changed its model or its options")
        others = [m for m in listing.machines if m.id != params.machine and FILE_SERVER in m.endpoints]
        return sorted(others, key=lambda machine: not machine.join_url)

    def _peer(self, machine: MachineInfo) -> PeerClient:
        assert self.gateway
        endpoint = self.gateway.resolve_endpoint(machine.endpoints[FILE_SERVER])
        return PeerClient(join_address(*endpoint), self.gateway.secret)

    def _other_weights(self, copy: Path, evidence: str) -> StartupError:
        return StartupError(
            f"{copy} holds other weights than the cluster's {self._manifest.model} ({evidence}); "
            "give another --model-folder, or none to get them from the cluster"
        )


def _reported(name: str, machines: Iterable[MachineInfo]) -> FileInfo | None:
    """For a shard whose hash the manifest lacks, the first machine that has it sets the hash."""
    return next((machine.files[name] for machine in machines if name in machine.files), None)
