"""The real compose files, in a copy of the checkout that has a `.env` and a project name of its own."""

import json
import os
import shutil

from tests.compose.engines import docker_can, run, tool
from tests.support.processes import ROOT


class Project:
    def __init__(self, folder, environment=None):
        self.folder = folder
        for name in run("git", "ls-files", "-zco", "--exclude-standard", cwd=ROOT).split("\0"):
            if (ROOT / name).is_file() and name != ".env":
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, folder / name)
        self._program = (
            ["docker", "compose"] if docker_can("compose", "version") else [tool("docker-compose")]
        )
        needed = {k: v for k, v in os.environ.items() if k in ("PATH", "HOME") or k.startswith("DOCKER_")}
        self._environment = needed | {"COMPOSE_PROJECT_NAME": "petalgate-test"} | (environment or {})

    def __call__(self, *words, **options):
        return run(*self._program, *words, cwd=self.folder, env=self._environment, **options)

    def set(self, **variables):
        (self.folder / ".env").write_text("".join(f"{key}={value}\n" for key, value in variables.items()))

    def config(self, *flags):
        return json.loads(self(*flags, "config", "--format=json"))
