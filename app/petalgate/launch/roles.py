"""The command and environment that start a role. The worker package is run, never imported."""

import os
import sys

from petalgate_proto.process import SETTINGS_VARIABLE
from petalgate_proto.settings import Settings


def role_command(role: str) -> list[str]:
    module = ["petalgate.gateway"] if role == "gateway" else ["petalgate_worker", role]
    # -P: a file in the current folder must not stand in for one of our imports.
    return [sys.executable, "-P", "-u", "-m", *module]


def role_environment(settings: Settings) -> dict[str, str]:
    return {**os.environ, SETTINGS_VARIABLE: settings.model_dump_json()}
