"""Makes the secrets that the volumes lack, and a new key in place of one that was revoked. It prints none.

With PETALGATE_DATABASE, it makes only the admin key, in that database.
"""

import asyncio
import os
from pathlib import Path

from petalgate.storage.keys import KeyLimits, KeyStore, digest_of
from petalgate_common.security.secret import Secret

_DATA = Path("/data")
_SECRETS = Path("/secrets")


async def main() -> None:
    # Prometheus, Grafana and PostgreSQL read theirs as members of our group.
    os.umask(0o027)
    key_files = {"admin": _DATA / "admin.key"}
    if not (database := os.environ.get("PETALGATE_DATABASE")):
        _make_passwords()
        key_files["prometheus"] = _SECRETS / "prometheus/key"
    keys = KeyStore(_DATA, database)
    for name, path in key_files.items():
        known = await keys.find(digest_of(path.read_text().strip())) if path.exists() else None
        if not known or known.revoked:
            # One whose file was lost still holds the name.
            await keys.revoke(name)
            _write(path, await keys.create(name, True, KeyLimits(None, None, None)))


def _make_passwords() -> None:
    postgres = _SECRETS / "postgres/password"
    for path in (_SECRETS / "cluster/secret", _SECRETS / "grafana/password", postgres):
        if not path.exists():
            _write(path, Secret.generate())
    # libpq ignores a password file that the group can read.
    if not (pgpass := postgres.with_name("pgpass")).exists():
        _write(pgpass, f"*:*:*:*:{postgres.read_text().strip()}", mode=0o600)


def _write(path: Path, text: str, mode: int = 0o640) -> None:
    draft = path.with_suffix(".draft")
    with draft.open("w") as file:
        os.fchmod(file.fileno(), mode)
        print(text, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)
    print(f"made {path}")


if __name__ == "__main__":
    asyncio.run(main())
