"""Makes the secrets that the volumes lack, and a new key in place of one that was revoked. It prints none."""

import asyncio
import os
from pathlib import Path

from petalgate.storage.keys import KeyLimits, KeyStore, digest_of
from petalgate_common.security.secret import Secret

_DATA = Path("/data")
_SECRETS = Path("/secrets")


async def main() -> None:
    # Prometheus and Grafana read theirs as members of our group.
    os.umask(0o027)
    for path in (_SECRETS / "cluster/secret", _SECRETS / "grafana/password"):
        if not path.exists():
            _write(path, Secret.generate())
    keys = KeyStore(_DATA)
    for name, path in (("admin", _DATA / "admin.key"), ("prometheus", _SECRETS / "prometheus/key")):
        known = await keys.find(digest_of(path.read_text().strip())) if path.exists() else None
        if not known or known.revoked:
            # One whose file was lost still holds the name.
            await keys.revoke(name)
            _write(path, await keys.create(name, True, KeyLimits(None, None, None)))


def _write(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)
    print(f"made {path}")


if __name__ == "__main__":
    asyncio.run(main())
