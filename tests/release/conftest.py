import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import release


@pytest.fixture(scope="session")
def release_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("release")


@pytest.fixture(scope="session")
def released(release_folder):
    """The environment of a process that runs the last release."""
    return release.unpack(release_folder)


@pytest.fixture(scope="session")
def run_script():
    """Runs a script of this folder, on today's code or with `env` on the release's, and gives its output."""

    def run(script, *words, env=None, given=None):
        command = [sys.executable, Path(__file__).with_name(script), *words]
        environment = os.environ | (env or {})
        return subprocess.run(
            command, env=environment, input=given, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    return run
