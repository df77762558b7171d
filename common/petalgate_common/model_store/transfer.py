"""The protocol by which machines send each other model files, and its client.

A request is `GET /files/NAME?from=BYTE`, signed with the cluster secret. 200 or 206 brings bytes from there on,
and the client asks again if they end early. 202 means that the server is still getting the file from the hub.
"""

import hashlib
import re
import time
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from petalgate_common.cluster.signed_http import ConnectionFailedError, RefusedError, signed_request
from petalgate_common.errors import StartupError
from petalgate_common.files import sync_to_disk
from petalgate_common.model_store.hashes import cache_digest
from petalgate_common.model_store.progress import with_progress
from petalgate_common.model_store.store import FileInfo
from petalgate_common.security.secret import Secret

_SILENCE_SECONDS = 30
_POLL_SECONDS = 1
_PAST_THE_END = 2**59


class SourceError(StartupError):
    """One source cannot give a file. Another may."""


def parse_target(target: str) -> tuple[str, int] | None:
    """The file's name, and the byte to start at."""
    match = re.fullmatch(r"/files/([^/?]+)\?from=([0-9]{1,18})", target)
    return (urllib.parse.unquote(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class PeerClient:
    """Calls the file server of another machine."""

    address: str
    secret: Secret

    def download(self, name: str, info: FileInfo, blob: Path) -> None:
        """Resumes what an earlier attempt left beside `blob`, and creates `blob` if the hash is right."""
        partial = blob.with_suffix(".part")
        with partial.open("a+b") as file:
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256")
            for chunk in with_progress(self._read(name, file.tell(), info.size), file.tell(), info.size):
                file.write(chunk)
                sha256.update(chunk)
        if sha256.hexdigest() != info.sha256:
            partial.unlink()
            raise SourceError(f"what {self.address} sent has another SHA-256")
        # Later runs trust the name, so a power cut must not leave it on a file whose bytes never reached the disk.
        sync_to_disk(partial)
        cache_digest(partial.replace(blob), info.sha256)

    def prefetch(self, name: str) -> None:
        """Makes the machine get the file from the hub, and takes none of its bytes."""
        list(self._read_once(name, _PAST_THE_END, _PAST_THE_END))

    def _read(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        while (first := start) < stop:
            try:
                for chunk in self._read_once(name, start, stop):
                    start += len(chunk)
                    yield chunk
            except SourceError as error:
                # A connection that broke is opened again. After a silence, the next source is tried.
                cause = error.__cause__
                if start == first or (isinstance(cause, ConnectionFailedError) and cause.timed_out):
                    raise

    def _read_once(self, name: str, start: int, stop: int) -> Iterator[bytes]:
        url, target = f"http://{self.address}", f"/files/{urllib.parse.quote(name)}?from={start}"
        try:
            with signed_request(url, "GET", target, secret=self.secret, timeout=_SILENCE_SECONDS) as response:
                if response.status_code == HTTPStatus.ACCEPTED:
                    time.sleep(_POLL_SECONDS)
                    return
                chunks = response.iter_raw()
                while start < stop and (chunk := next(chunks, b"")[: stop - start]):
                    start += len(chunk)
                    yield chunk
        except RefusedError as error:
            raise SourceError(f"{self.address} says: {error}") from error
        except ConnectionFailedError as error:
            raise SourceError(f"{self.address} failed: {error}") from error
        if start < stop:
            raise SourceError(f"{self.address} sent only part of it")
