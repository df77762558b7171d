"""The tables of stored responses, in both dialects."""

from petalgate.storage.keys import KEYS_SCHEMA
from petalgate.storage.schema import Schema

# These read the same in both dialects, but for the name of a type.
_TAKEOVER_TABLES = [
    # One for each unfinished response. Every write checks it, so it is apart from the large columns.
    """CREATE TABLE runs (
        response TEXT PRIMARY KEY REFERENCES responses ON DELETE CASCADE,
        -- The fencing token: it grows whenever the response changes hands.
        epoch INTEGER NOT NULL DEFAULT 0,
        -- How many gateways in a row have died with it.
        crashes INTEGER NOT NULL DEFAULT 0,
        cancelled INTEGER NOT NULL DEFAULT 0,
        -- Null if it has no checkpoint.
        model TEXT
    )""",
    """CREATE TABLE checkpoints (
        response TEXT PRIMARY KEY REFERENCES runs ON DELETE CASCADE,
        prompt_tokens INTEGER NOT NULL,
        data {bytes} NOT NULL
    )""",
    # The deltas behind the events up to `number`, as JSON.
    """CREATE TABLE progress (
        response TEXT NOT NULL REFERENCES runs ON DELETE CASCADE,
        number INTEGER NOT NULL,
        data {bytes} NOT NULL,
        PRIMARY KEY (response, number)
    )""",
    # Of ended background responses, until it has been added to their keys. It outlasts a deleted response.
    """CREATE TABLE pending_usage (
        response TEXT PRIMARY KEY,
        owner TEXT NOT NULL,
        prompt_tokens INTEGER NOT NULL,
        completion_tokens INTEGER NOT NULL
    )""",
]
# Both are null in a row from an earlier format.
_PENDING_DAY_AND_MODEL = [
    "ALTER TABLE pending_usage ADD COLUMN day TEXT",
    "ALTER TABLE pending_usage ADD COLUMN model TEXT",
]
# Formats 1 and 2 have unfinished responses with no run.
ADD_MISSING_RUNS = "INSERT OR IGNORE INTO runs (response) SELECT id FROM responses WHERE runner IS NOT NULL"

# A commit then survives the death of the process, without an fsync for every token.
_PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;"
_FORMATS = [
    [
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            created REAL NOT NULL,
            -- The gateway that is generating it; null once it is over.
            runner TEXT,
            -- Every input item, those of previous responses included, as a JSON list.
            input BLOB NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX responses_by_age ON responses (created)",
        "CREATE INDEX responses_running ON responses (runner) WHERE runner IS NOT NULL",
        """CREATE TABLE events (
            response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
            number INTEGER NOT NULL,
            type TEXT NOT NULL,
            data BLOB NOT NULL,
            PRIMARY KEY (response, number)
        ) WITHOUT ROWID""",
    ],
    # The digest of the key that made it; empty if the gateway had no keys.
    [
        "ALTER TABLE responses ADD COLUMN owner TEXT NOT NULL DEFAULT ''",
        "CREATE INDEX responses_by_owner ON responses (owner, created)",
    ],
    [*(table.format(bytes="BLOB") for table in _TAKEOVER_TABLES), ADD_MISSING_RUNS],
    _PENDING_DAY_AND_MODEL,
]
_POSTGRES_FORMATS = [
    [
        """CREATE TABLE responses (
            id TEXT PRIMARY KEY,
            created DOUBLE PRECISION NOT NULL,
            runner TEXT,
            input BYTEA NOT NULL,
            body BYTEA NOT NULL,
            owner TEXT NOT NULL
        )""",
        "CREATE INDEX responses_by_age ON responses (created)",
        "CREATE INDEX responses_running ON responses (runner) WHERE runner IS NOT NULL",
        "CREATE INDEX responses_by_owner ON responses (owner, created)",
        """CREATE TABLE events (
            response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE,
            number BIGINT NOT NULL,
            type TEXT NOT NULL,
            data BYTEA NOT NULL,
            PRIMARY KEY (response, number)
        )""",
        *(table.format(bytes="BYTEA") for table in _TAKEOVER_TABLES),
        # Each gateway's lease: its last renewal, and since when it has renewed without a gap.
        """CREATE TABLE gateways (
            id TEXT PRIMARY KEY,
            renewed DOUBLE PRECISION NOT NULL,
            since DOUBLE PRECISION NOT NULL
        )""",
    ],
    _PENDING_DAY_AND_MODEL,
]
RESPONSES_SCHEMA = Schema("responses", _PRAGMAS, _FORMATS, _POSTGRES_FORMATS, uses=(KEYS_SCHEMA,))
