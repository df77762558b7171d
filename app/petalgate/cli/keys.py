"""`petalgate keys create|list|update|revoke|usage`."""

import asyncio
import contextlib
import datetime
import functools
import time
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, model_validator

from petalgate.cli.options import CommandTable
from petalgate.cli.terminal.listing import print_csv, print_json, print_table
from petalgate.storage.data_folder import require_folder
from petalgate.storage.database import fatal_storage_errors
from petalgate.storage.keys import KeyLimits, KeyRecord, KeyStore, KeyUsage
from petalgate.storage.usage_report import UsageRow, sum_by, usage_rows
from petalgate_common.config.loading import flag
from petalgate_common.config.settings import POSITIONAL, DatabaseOptions, allowing_json_field
from petalgate_common.config.values import COMMA_SEPARATED, Count
from petalgate_common.errors import StartupError

# What `none` is parsed to, since None stands for an option that was not given.
_NO_LIMIT = 0
_USAGE_HEADING = ("requests", "prompt tokens", "reply tokens")
_KEY_HEADING = ("name", "created", "state", "requests/min", "tokens/min", "at once", *_USAGE_HEADING)


def _check_name(name: str) -> str:
    if not (0 < len(name) <= 128 and name.isprintable()):
        raise ValueError("a key's name has 1 to 128 printable characters")
    return name


def _parse_limit(value: object) -> int:
    if str(value).strip().lower() == "none":
        return _NO_LIMIT
    with contextlib.suppress(ValueError):
        return TypeAdapter[int](Count).validate_python(value)
    raise ValueError(f"expected a number from 1 to {2**31}, or none for no limit, got {value!r}")


def _parse_day(value: object) -> str:
    with contextlib.suppress(ValueError):
        return datetime.date.fromisoformat(str(value).strip()).isoformat()
    raise ValueError(f"expected a day such as 2026-01-31, got {value!r}")


_Limit = Annotated[int, BeforeValidator(_parse_limit)]
_Day = Annotated[str, BeforeValidator(_parse_day)]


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


class _UpdateSettings(_NameSettings):
    requests_per_minute: _Limit | None = None
    """none removes the limit. Default: unchanged."""
    tokens_per_minute: _Limit | None = None
    """Of prompts and replies together; none removes the limit. Default: unchanged."""
    max_concurrent: _Limit | None = None
    """Requests that may run or wait at once; none removes the limit. Default: unchanged."""


with allowing_json_field():

    class _ListSettings(DatabaseOptions):
        json: bool = False  # type: ignore[assignment]
        """Print JSON in place of the table."""


with allowing_json_field():

    class _UsageSettings(DatabaseOptions):
        name: Annotated[Annotated[str, AfterValidator(_check_name)] | None, POSITIONAL] = None
        # Not --model, which a variable or a config file that is meant for `up` would set unnoticed.
        only_model: str | None = None
        """Count only this model, by its id. Default: all."""
        since: _Day | None = None
        """The first day to count, as YYYY-MM-DD in UTC. Default: no bound."""
        until: _Day | None = None
        """The last day to count. Default: no bound."""
        by: Annotated[tuple[Literal["day", "key", "model"], ...], COMMA_SEPARATED] = ()
        """The columns to keep apart, such as key,model; the others are added up. Default: day,key,model."""
        csv: bool = False
        """Print CSV in place of the table."""

        @model_validator(mode="after")
        def _agree(self) -> Self:
            if self.json and self.csv:
                raise ValueError("give either --json or --csv")
            if self.since and self.until and self.since > self.until:
                raise ValueError("--since is after --until")
            return self

        def selects(self, row: UsageRow) -> bool:
            if (self.since or self.until) and not row.day:
                return False
            in_range = (self.since or row.day) <= row.day <= (self.until or row.day)
            return in_range and self.name in (None, row.key) and self.only_model in (None, row.model)

        json: bool = False  # type: ignore[assignment]
        """Print JSON in place of the table."""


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
def _update(settings: _UpdateSettings) -> None:
    """Change or remove a key's limits. Running gateways follow within a second.

    \b
    Example: petalgate keys update laptop --requests-per-minute 120 --max-concurrent none
    """
    given = settings.model_dump(include=set(KeyLimits._fields), exclude_none=True)
    if not given:
        raise StartupError(f"give a limit to change: {', '.join(map(flag, KeyLimits._fields))}")
    changes = {field: None if limit == _NO_LIMIT else limit for field, limit in given.items()}
    if not (key := asyncio.run(_existing_store(settings).update_limits(settings.name, changes))):
        raise _no_working_key(settings)
    print_table([_KEY_HEADING, _row(key)])


@fatal_storage_errors()
def _revoke(settings: _NameSettings) -> None:
    """Make a key stop working, within a second and for good.

    \b
    Example: petalgate keys revoke laptop
    """
    if not asyncio.run(_existing_store(settings).revoke(settings.name)):
        raise _no_working_key(settings)


@fatal_storage_errors()
def _list(settings: _ListSettings) -> None:
    """Show each key's limits and what it has used.

    \b
    Example: petalgate keys list
    """
    keys = asyncio.run(_existing_store(settings).all())
    if settings.json:
        print_json(map(_entry, keys))
    else:
        print_table([_KEY_HEADING, *map(_row, keys)])


@fatal_storage_errors()
def _usage(settings: _UsageSettings) -> None:
    """Show requests and tokens by day (UTC), key and model. Given NAME, only that key's.

    \b
    Example: petalgate keys usage
    Example: petalgate keys usage laptop --since 2026-01-01 --by model --csv
    """
    keys, daily = asyncio.run(_existing_store(settings).all_with_daily_usage())
    if settings.name and all(key.name != settings.name for key in keys):
        raise StartupError(f"{_place(settings)} has no key {settings.name!r}; see petalgate keys list")
    columns = list(dict.fromkeys(settings.by or ("day", "key", "model")))
    sums = sum_by(filter(settings.selects, usage_rows(keys, daily)), columns)
    rows = [[*(text or None for text in group), *usage] for group, usage in sums.items()]
    fields = [*columns, *KeyUsage._fields]
    if settings.json:
        print_json(dict(zip(fields, row, strict=True)) for row in rows)
    elif settings.csv:
        print_csv([fields, *rows])
    else:
        total = functools.reduce(KeyUsage.plus, sums.values(), KeyUsage())
        print_table([[*columns, *_USAGE_HEADING], *rows, ["total", *[""] * len(columns[1:]), *total]])


def _existing_store(settings: DatabaseOptions) -> KeyStore:
    # The default folder is missing on a new machine, and is no mistake.
    if not settings.database and "data_dir" in settings.model_fields_set:
        require_folder(settings.data_dir)
    return KeyStore(settings.data_dir, settings.database)


def _place(settings: DatabaseOptions) -> str:
    return "the database" if settings.database else str(settings.data_dir)


def _no_working_key(settings: _NameSettings) -> StartupError:
    return StartupError(f"{_place(settings)} has no working key {settings.name!r}; see petalgate keys list")


def _row(key: KeyRecord) -> list[object]:
    state = "revoked" if key.revoked else "admin" if key.admin else "active"
    limits = (key.requests_per_minute, key.tokens_per_minute, key.max_concurrent)
    created = time.strftime("%Y-%m-%d", time.localtime(key.created))
    return [key.name, created, state, *limits, key.requests, key.prompt_tokens, key.completion_tokens]


def _entry(key: KeyRecord) -> dict[str, object]:
    return {field: value for field, value in key._asdict().items() if field != "digest"}


KEY_COMMANDS: CommandTable = {
    "create": (_CreateSettings, _create),
    "list": (_ListSettings, _list),
    "update": (_UpdateSettings, _update),
    "revoke": (_NameSettings, _revoke),
    "usage": (_UsageSettings, _usage),
}
