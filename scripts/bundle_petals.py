"""Build hook that puts the unmodified Petals wheel inside ours.

Petals cannot be a plain dependency: it pins a hivemind that no longer builds, pydantic 1 and
transformers 4.34. `petalgate_worker.swarm` puts the bundled wheel on `sys.path`.
"""

import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VERSION = "2.2.0.post1"
_SHA256 = "2d8f24bfe0938ae31414dc27593103816b79731a4b78dbcbbb5719ad054dfc5b"


class BundlePetals(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, "workers/petalgate_worker/swarm/_vendor")
        wheel = folder / f"petals-{_VERSION}-py3-none-any.whl"
        if not wheel.exists():
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", *download, f"petals=={_VERSION}"], check=True)
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _SHA256:
            raise RuntimeError(f"{wheel} is not the published Petals wheel; delete it and build again")
        with zipfile.ZipFile(wheel) as archive:
            (folder / "PETALS-LICENSE").write_bytes(archive.read(f"petals-{_VERSION}.dist-info/LICENSE"))
