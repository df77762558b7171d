"""The last release's own code, from git history."""

import os
import shutil
import subprocess

from tests.support.processes import ROOT

COMMIT = "1fc7dc5"
SOURCES = ("app", "workers", "proto")
_BUNDLED_PETALS = "workers/petalgate_worker/swarm/_vendor"


def unpack(folder, commit=COMMIT):
    """The environment in which `python` and `petalgate` run the release instead of today's code."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", commit, *SOURCES], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    shutil.copytree(ROOT / _BUNDLED_PETALS, folder / _BUNDLED_PETALS, dirs_exist_ok=True)
    return {"PYTHONPATH": os.pathsep.join(str(folder / source) for source in SOURCES)}
