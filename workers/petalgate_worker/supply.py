"""Fills a machine's shelf from a local copy, the other machines or the hub. Every file is checked by its hash."""

import fcntl
import http.client
import logging
import time
import urllib.error
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub

from petalgate_proto import member
from petalgate_proto.cluster import FILES, Claim, Grant, Listing, Machine
from petalgate_proto.launching import Enrolment
from petalgate_proto.process import StartupError
from petalgate_proto.reaching import explain
from petalgate_proto.rendezvous import Rendezvous, read_refusal
from petalgate_proto.secret import Secret
from petalgate_proto.shelf import Content, Shelf
from petalgate_proto.stored import read_stored, write_private
from petalgate_proto.values import format_size, join_address
from petalgate_worker.gguf_copies import gguf_files_at, shelve_whole
from petalgate_worker.model.loading.digests import file_digest, remember_digest
from petalgate_worker.model.loading.gguf.download import HubFile
from petalgate_worker.model.loading.gguf.layout import INDEX, Index, Part
from petalgate_worker.model.loading.gguf.variants import split_variant

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

_SILENCE_SECONDS = 30
_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 8
_REPORT_POLL_SECONDS = 0.25
_CHUNK_BYTES = 2**20
_PAST_THE_END = 2**59


class _NotThereError(Exception):
    """One source cannot give a file."""


class _OtherModelError(StartupError):
    """Waiting would not mend it."""


class Supply:
    def __init__(
        self, shelf: Shelf, enrolment: Enrolment | None = None, secret: Secret | None = None
    ) -> None:
        """Without an enrolment, no other machine is asked."""
        self._shelf = shelf
        self._manifest = shelf.manifest()
        self._repo = split_variant(self._manifest.model)[0]
        self._enrolment = enrolment
        self._gateway = (
            Rendezvous(enrolment.gateway, secret, enrolment.tls_ca)
            if enrolment and enrolment.gateway and secret
            else None
        )
        self._checked: set[str] = set()
        self._hub_failure = "" if self._manifest.revision else "the model came from a folder"

    def adopt(self, copy: Path | None) -> None:
        """Shelves what a folder has. Without one, the folder that the model's name stands for is tried."""
        if INDEX in self._manifest.texts:
            self._adopt_gguf(copy)
            return
        if copy and not copy.is_dir():
            raise StartupError(f"there is no folder {copy}; check --model-folder")
        folder = copy or Path(self._manifest.model).expanduser()
        found = {name: content for name, content in self._manifest.files.items() if (folder / name).is_file()}
        if copy and not found.keys() & self._manifest.shards.keys() and any(copy.glob("*.safetensors")):
            raise self._other_weights(copy, "none of its files has a name that the cluster's have")
        vouched = None in found.values() and self._gateway and self._persist(self._machines)
        for name, listed in found.items():
            content = listed or _vouched(name, vouched or [])
            if content or copy:
                fits = self._shelve(name, folder / name, content)
                if copy and not fits and name in self._manifest.shards:
                    raise self._other_weights(copy, f"{name} has another SHA-256")

    def put_index(self, index: Index) -> None:
        """The index of a GGUF model is made by the gateway's machine, and is in no folder or repository."""
        blob = self._shelf.blobs / self._manifest.texts[INDEX].sha256
        write_private(blob, index.model_dump_json())

    def get(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self._checked):
            self._persist(lambda: self._get(name))  # noqa: B023

    def claim(self, num_blocks: int, context_lengths: tuple[int, ...] = ()) -> range:
        """The blocks that the cluster most needs, which the gateway then counts as this machine's."""
        gateway = self._gateway
        assert gateway and self._enrolment
        claim = Claim(machine=self._enrolment.machine, num_blocks=num_blocks, context_lengths=context_lengths)
        return range(*self._persist(lambda: gateway.ask("POST", "/cluster/claims", Grant, claim)).blocks)

    def _adopt_gguf(self, copy: Path | None) -> None:
        if copy and not copy.exists():
            raise StartupError(f"there is no file or folder {copy}; check --model-folder")
        self.get([INDEX])
        index = read_stored(self._shelf.folder / INDEX, Index)
        assert index
        offered = gguf_files_at(copy or Path(self._repo).expanduser())
        used = False
        for part in index.parts:
            cached = self._hub_file(part).cached_whole() if self._manifest.revision else None
            others = [(self._shelf.folder / part.file_key).resolve(), *filter(None, [cached])]
            try:
                found = shelve_whole(self._shelf, part, [*offered, *others])
            except OSError as error:
                raise StartupError(f"cannot take {part.name} into {self._shelf.folder}: {error}") from error
            if found:
                self._checked.update(part.shards)
            used |= found in offered
        if copy and offered and not used:
            raise self._other_weights(copy, f"no file there has the SHA-256 of {index.parts[0].name}")

    def _gguf_part(self, name: str) -> Part | None:
        """The file that has this shard, if the model is a GGUF one."""
        if name == INDEX or INDEX not in self._manifest.texts:
            return None
        index = read_stored(self._shelf.folder / INDEX, Index)
        return index.part_with(name) if index else None

    def _hub_file(self, part: Part) -> HubFile:
        assert self._manifest.revision
        return HubFile(self._repo, self._manifest.revision, part)

    def _get(self, name: str) -> None:
        content = self._manifest.files[name] or self._shelf.held(name)
        if content and self._shelve(name, self._shelf.blobs / content.sha256, content):
            return None
        self._shelf.drop(name)
        if content and (cached := self._in_hub_cache(name)) and self._shelve(name, cached, content):
            return None
        machines = self._machines()
        content = self._manifest.files[name] or _vouched(name, machines)
        holders = [machine for machine in machines if content and machine.files.get(name) == content]
        # Last, a machine that can reach the hub is asked to get the file for this one.
        sources = [
            *holders,
            None,
            *(other for other in machines if other not in holders and self._manifest.revision),
        ]
        causes = []
        for source in sources:
            try:
                if source is None:
                    return self._from_hub(name, content)
                if not content and self._gguf_part(name):
                    content = self._await_hash(source, name)
                if content:
                    return self._from_machine(source, name, content)
            except _NotThereError as error:
                causes.append(str(error))
        if self._gateway and not holders:
            causes.insert(0, "no other machine holds it")
        raise StartupError(
            f"cannot get {name} of {self._manifest.model}: {'; '.join(causes)}. "
            "Give a folder that has it as --model-folder, or hold other --blocks here"
        )

    def _in_hub_cache(self, name: str) -> Path | None:
        if not self._manifest.revision:
            return None
        if part := self._gguf_part(name):
            return shard if (shard := self._hub_file(part).folder / name).is_file() else None
        path = hub.try_to_load_from_cache(self._repo, name, revision=self._manifest.revision)
        return Path(path) if isinstance(path, str) else None

    def _from_hub(self, name: str, content: Content | None) -> None:
        if name == INDEX:
            raise _NotThereError("it is not on the hub")
        if not self._hub_failure:
            part = self._gguf_part(name)
            # A cached copy has already failed its check.
            rejected = self._in_hub_cache(name) if content else None
            try:
                if part:
                    if rejected:
                        rejected.unlink()
                    path = self._hub_file(part).download(name, part.shards[name])
                else:
                    _log.info("getting %s from the hub", name)
                    revision, force = self._manifest.revision, bool(rejected)
                    path = Path(
                        hub.hf_hub_download(self._repo, name, revision=revision, force_download=force)
                    )
            except Exception as error:
                # Remembered, since a machine without internet would wait out a timeout for every file.
                known = isinstance(error, StartupError)
                self._hub_failure = (
                    str(error) if known else f"the hub did not give it ({type(error).__name__})"
                )
            else:
                if self._shelve(name, path, content):
                    return
                if part:
                    path.unlink()
                raise _NotThereError("the hub's copy has another SHA-256")
        raise _NotThereError(self._hub_failure)

    def _await_hash(self, machine: Machine, name: str) -> Content:
        """The hub has no hash of a GGUF shard, so the machine that gets it from there reports one."""
        assert self._gateway
        address = join_address(*self._gateway.locate(machine.endpoints[FILES]))
        while not (content := _vouched(name, machines := self._machines())):
            if machine.id not in {other.id for other in machines}:
                raise _NotThereError(f"{address} has left the cluster")
            # No bytes are read; the request only makes it fetch the shard.
            list(self._chunks(address, name, _PAST_THE_END, _PAST_THE_END))
            time.sleep(_REPORT_POLL_SECONDS)
        return content

    def _from_machine(self, machine: Machine, name: str, content: Content) -> None:
        assert self._gateway
        address = join_address(*self._gateway.locate(machine.endpoints[FILES]))
        blob = self._shelf.blobs / content.sha256
        part = blob.with_suffix(".part")
        _log.info("getting %s (%s) from %s", name, format_size(content.size), address)
        try:
            blob.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with blob.with_name(".lock").open("w") as lock:
                # Another command on this machine may be after the same file.
                fcntl.flock(lock, fcntl.LOCK_EX)
                if self._shelve(name, blob, content):
                    return
                self._download(address, name, content, part)
                if file_digest(part) != content.sha256:
                    part.unlink()
                    raise _NotThereError(f"what {address} sent has another SHA-256")
                part.replace(blob)
                remember_digest(blob.resolve(), content.sha256)
                self._shelf.put(name, content.sha256, blob)
        except OSError as error:
            raise StartupError(
                f"cannot write {part}: {error.strerror}; make room, or change --data-dir"
            ) from error
        self._checked.add(name)

    def _download(self, address: str, name: str, content: Content, part: Path) -> None:
        """Goes on from what an earlier attempt left in `part`."""
        with part.open("ab") as file:
            while (start := file.tell()) < content.size:
                try:
                    file.writelines(self._chunks(address, name, start, content.size))
                except _NotThereError as error:
                    # A connection that broke is opened again. After a silence, the next source is tried.
                    if file.tell() == start or isinstance(error.__cause__, TimeoutError):
                        raise

    def _chunks(self, address: str, name: str, start: int, stop: int) -> Iterable[bytes]:
        assert self._gateway
        target = f"/files/{urllib.parse.quote(name)}?from={start}"
        try:
            with member.call(
                f"http://{address}", "GET", target, b"", self._gateway.secret, None, _SILENCE_SECONDS
            ) as response:
                if response.status == http.HTTPStatus.ACCEPTED:
                    # It is still getting the file from the hub.
                    time.sleep(_RETRY_SECONDS)
                    return
                while start < stop and (chunk := response.read(min(_CHUNK_BYTES, stop - start))):
                    start += len(chunk)
                    yield chunk
        except urllib.error.HTTPError as error:
            raise _NotThereError(f"{address} says: {read_refusal(error)[1]}") from error
        except (OSError, http.client.HTTPException) as error:
            raise _NotThereError(f"{address} failed: {explain(error)}") from error
        if start < stop:
            raise _NotThereError(f"{address} sent only part of it")

    def _shelve(self, name: str, path: Path, content: Content | None) -> bool:
        """Whether the file is there and has that content. With none given, any will do."""
        try:
            if not path.is_file() or (content and path.stat().st_size != content.size):
                return False
            digest = file_digest(path.resolve())
            if content and digest != content.sha256:
                return False
            self._shelf.put(name, digest, path)
        except OSError as error:
            raise StartupError(f"cannot take {path} into {self._shelf.folder}: {error}") from error
        self._checked.add(name)
        return True

    def _machines(self) -> list[Machine]:
        """The others that hand out files, the gateway's first."""
        if not (self._gateway and self._enrolment):
            return []
        listing = self._gateway.ask("GET", "/cluster/machines", Listing)
        if listing.card_digest not in (None, self._enrolment.card_digest):
            raise _OtherModelError("the cluster has changed its model or its options")
        others = [m for m in listing.machines if m.id != self._enrolment.machine and FILES in m.endpoints]
        return sorted(others, key=lambda machine: not machine.join_url)

    def _persist(self, attempt: Callable[[], _T]) -> _T:
        """A machine that comes back after a power cut may be the first, and waits for the others."""
        said, pause = "", _RETRY_SECONDS
        while True:
            try:
                return attempt()
            except StartupError as error:
                if isinstance(error, _OtherModelError) or not (self._enrolment and self._enrolment.patient):
                    raise
                if said != (said := str(error)):
                    _log.warning("waiting: %s", said)
            time.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)
            if self._manifest.revision and pause == _MAX_RETRY_SECONDS:
                # The network may have come up after this process did.
                self._hub_failure = ""

    def _other_weights(self, copy: Path, sign: str) -> StartupError:
        return StartupError(
            f"{copy} holds other weights than the cluster's {self._manifest.model} ({sign}); "
            "give another --model-folder, or none to get them from the cluster"
        )


def _vouched(name: str, machines: Iterable[Machine]) -> Content | None:
    """For a shard that the gateway's machine never saw, the first machine that has it sets the content."""
    return next((machine.files[name] for machine in machines if name in machine.files), None)
