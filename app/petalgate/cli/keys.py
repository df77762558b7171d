"""`petalgate keys create|list|revoke`."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator

from petalgate.access.keys import Key, Keys, Limits
from petalgate.database import fatal_storage_errors
from petalgate_proto.process import StartupError
from petalgate_proto.settings import POSITIONAL, Settings, StorageOptions
from petalgate_proto.values import Count

_T = TypeVar("_T")


def _check_name(name: str) -> str:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise ValueError("a key's name has 1 to 128 printable characters")
    return name


class _Named(StorageOptions):
    name: Annotated[str, AfterValidator(_check_name), POSITIONAL]


class _CreateSettings(_Named):
    admin: bool = False
    """Let it read /admin and /metrics."""
    requests_per_minute: Count | None = None
    """Default: no limit."""
    tokens_per_minute: Count | None = None
    """Of prompts and replies together. Default: no limit."""
    max_concurrent: Count | None = None
    """Requests that may run or wait at once. Default: no limit."""


def _create(settings: _CreateSettings) -> None:
    """Make a key and print it, once. From then on the gateway asks for a key.

    \b
    Example: petalgate keys create laptop --requests-per-minute 60
    """
    limits = Limits(settings.requests_per_minute, settings.tokens_per_minute, settings.max_concurrent)
    print(_run(Keys(settings.data_dir).create(settings.name, settings.admin, limits)))


def _revoke(settings: _Named) -> None:
    """Make a key stop working, at once and for good.

    \b
    Example: petalgate keys revoke laptop
    """
    if not _run(Keys(settings.data_dir).revoke(settings.name)):
        raise StartupError(
            f"{settings.data_dir} has no working key {settings.name!r}; see petalgate keys list"
        )


def _list(settings: StorageOptions) -> None:
    """Show each key's limits and what it has used.

    \b
    Example: petalgate keys list
    """
    head = [
        "name",
        "created",
        "state",
        "requests/min",
        "tokens/min",
        "at once",
        "requests",
        "prompt tokens",
        "reply tokens",
    ]
    rows = [head, *map(_row, _run(Keys(settings.data_dir).all()))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _row(key: Key) -> list[str]:
    state = "revoked" if key.revoked else "admin" if key.admin else "active"
    limits = (key.requests_per_minute, key.tokens_per_minute, key.max_concurrent)
    used = (key.requests, key.prompt_tokens, key.completion_tokens)
    created = time.strftime("%Y-%m-%d", time.localtime(key.created))
    return [key.name, created, state, *(str(limit or "-") for limit in limits), *map(str, used)]


def _run(work: Coroutine[Any, Any, _T]) -> _T:
    with fatal_storage_errors():
        return asyncio.run(work)


KEY_COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "create": (_CreateSettings, _create),
    "list": (StorageOptions, _list),
    "revoke": (_Named, _revoke),
}
