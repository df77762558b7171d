"""`petalgate keys create|list|revoke`."""

import asyncio
import time
from typing import Annotated

from pydantic import AfterValidator

from petalgate.cli.options import CommandTable
from petalgate.storage.database import fatal_storage_errors
from petalgate.storage.keys import KeyLimits, KeyRecord, KeyStore
from petalgate_common.config.settings import POSITIONAL, DatabaseOptions
from petalgate_common.config.values import Count
from petalgate_common.errors import StartupError


def _check_name(name: str) -> str:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise ValueError("a key's name has 1 to 128 printable characters")
    return name


class _NameSettings(DatabaseOptions):
    name: Annotated[str, AfterValidator(_check_name), POSITIONAL]


class _CreateSettings(_NameSettings):
    admin: bool = False
    """Let it read /admin and /metrics."""
    requests_per_minute: Count | None = None
    """Default: no limit."""
    tokens_per_minute: Count | None = None
    """Of prompts and replies together. Default: no limit."""
    max_concurrent: Count | None = None
    """Requests that may run or wait at once. Default: no limit."""


@fatal_storage_errors()
def _create(settings: _CreateSettings) -> None:
    """Make a key and print it, once. From then on the gateway asks for a key.

    \b
    Example: petalgate keys create laptop --requests-per-minute 60
    """
    limits = KeyLimits(settings.requests_per_minute, settings.tokens_per_minute, settings.max_concurrent)
    print(
        asyncio.run(
            KeyStore(settings.data_dir, settings.database).create(settings.name, settings.admin, limits)
        )
    )


@fatal_storage_errors()
def _revoke(settings: _NameSettings) -> None:
    """Make a key stop working, within a second and for good.

    \b
    Example: petalgate keys revoke laptop
    """
    if not asyncio.run(KeyStore(settings.data_dir, settings.database).revoke(settings.name)):
        place = "the database" if settings.database else settings.data_dir
        raise StartupError(f"{place} has no working key {settings.name!r}; see petalgate keys list")


@fatal_storage_errors()
def _list(settings: DatabaseOptions) -> None:
    """Show each key's limits and what it has used.

    \b
    Example: petalgate keys list
    """
    head = ["name", "created", "state", "requests/min", "tokens/min", "at once"]
    head += ["requests", "prompt tokens", "reply tokens"]
    rows = [head, *map(_row, asyncio.run(KeyStore(settings.data_dir, settings.database).all()))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(key: KeyRecord) -> list[str]:
    state = "revoked" if key.revoked else "admin" if key.admin else "active"
    limits = (key.requests_per_minute, key.tokens_per_minute, key.max_concurrent)
    used = (key.requests, key.prompt_tokens, key.completion_tokens)
    created = time.strftime("%Y-%m-%d", time.localtime(key.created))
    return [key.name, created, state, *(str(limit or "-") for limit in limits), *map(str, used)]


KEY_COMMANDS: CommandTable = {
    "create": (_CreateSettings, _create),
    "list": (DatabaseOptions, _list),
    "revoke": (_NameSettings, _revoke),
}
