"""The command and environment that start a role. The worker package is run, never imported."""

import os
import sys

from petalgate_common.config.settings import Settings
from petalgate_common.process import SETTINGS_VARIABLE


def role_command(role: str) -> list[str]:
    module = ["petalgate.server.main"] if role == "gateway" else ["petalgate_worker", role]
    # -P: a file in the current folder must not stand in for one of our imports.
    return [sys.executable, "-P", "-u", "-m", *module]


def role_environment(settings: Settings) -> dict[str, str]:
    return {**os.environ, SETTINGS_VARIABLE: settings.to_json()}


def exec_role(role: str, settings: Settings) -> None:
    os.execve(sys.executable, role_command(role), role_environment(settings))
