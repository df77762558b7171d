"""Build hook that adds to the wheel what is not our source: Petals, and the compiled CPU kernels."""

import hashlib
import runpy
import subprocess
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_VERSION = "2.2.0.post1"
_SHA256 = "2d8f24bfe0938ae31414dc27593103816b79731a4b78dbcbbb5719ad054dfc5b"


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._bundle_petals()
        if self._compile_kernels():
            # ctypes loads them, so they suit any Python on this platform.
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def _compile_kernels(self) -> bool:
        """For every instruction set of this architecture. Without a compiler the wheel still works, more slowly."""
        build = runpy.run_path(str(Path(self.root, "workers/petalgate_worker/model/kernels/build.py")))
        folder, libraries = build["PREBUILT"], build["libraries"]()
        for stale in set(folder.glob("*.so")) - {folder / library.file_name for library in libraries}:
            stale.unlink()

        def compile_one(library: Any) -> None:
            try:
                library.build(folder)
            except (OSError, subprocess.SubprocessError) as error:
                self.app.display_warning(
                    f"{library.file_name} is left out: {getattr(error, 'stderr', error)}"
                )

        with ThreadPoolExecutor() as pool:
            list(pool.map(compile_one, libraries))
        return any(folder.glob("*.so"))

    def _bundle_petals(self) -> None:
        """Petals cannot be a plain dependency: it pins a hivemind that no longer builds, pydantic 1 and
        transformers 4.34. `petalgate_worker.swarm` puts its unmodified wheel on `sys.path`.
        """
        folder = Path(self.root, "workers/petalgate_worker/swarm/_vendor")
        wheel = folder / f"petals-{_VERSION}-py3-none-any.whl"
        if not wheel.exists():
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", *download, f"petals=={_VERSION}"], check=True)
        if hashlib.sha256(wheel.read_bytes()).hexdigest() != _SHA256:
            raise RuntimeError(f"{wheel} is not the published Petals wheel; delete it and build again")
        with zipfile.ZipFile(wheel) as archive:
            (folder / "PETALS-LICENSE").write_bytes(archive.read(f"petals-{_VERSION}.dist-info/LICENSE"))
