"""The command and environment that start a role. The worker package is run, never imported."""

import os
import sys
from typing import TypeVar

from petalgate_proto.process import SETTINGS_VARIABLE
from petalgate_proto.settings import Settings

_S = TypeVar("_S", bound=Settings)


def role_command(role: str) -> list[str]:
    module = ["petalgate.gateway"] if role == "gateway" else ["petalgate_worker", role]
    # -P: a file in the current folder must not stand in for one of our imports.
    return [sys.executable, "-P", "-u", "-m", *module]


def role_environment(settings: Settings) -> dict[str, str]:
    return {**os.environ, SETTINGS_VARIABLE: settings.model_dump_json()}


def become(role: str, settings: Settings) -> None:
    os.execve(sys.executable, role_command(role), role_environment(settings))


def derive(kind: type[_S], *sources: Settings, **own: object) -> _S:
    """Settings of another kind, from what these have for its fields. Later ones win, unless they have None."""
    values = {key: value for source in sources for key, value in source if value is not None} | own
    return kind.model_validate({key: value for key, value in values.items() if key in kind.model_fields})
