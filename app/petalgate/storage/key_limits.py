"""What all gateways on one PostgreSQL have spent of each key's limits."""

from collections.abc import Sequence
from typing import NamedTuple

import orjson

from petalgate.storage.database import Backend

# A gateway's open requests stop counting this long after its last report.
LEASE_SECONDS = 10

# Part of format 1 of the keys.
LIMITS_FORMAT_1 = [
    # The leaky buckets of `auth/quota.py`.
    """CREATE TABLE key_buckets (
        digest TEXT PRIMARY KEY,
        requests DOUBLE PRECISION NOT NULL,
        tokens DOUBLE PRECISION NOT NULL,
        updated DOUBLE PRECISION NOT NULL
    )""",
    """CREATE TABLE key_leases (
        digest TEXT NOT NULL,
        gateway TEXT NOT NULL,
        open_requests BIGINT NOT NULL,
        running_tokens BIGINT NOT NULL,
        spent_tokens BIGINT NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (digest, gateway)
    )""",
    "CREATE TYPE key_report AS (digest TEXT, requests_per_minute BIGINT, tokens_per_minute BIGINT, "
    "max_concurrent BIGINT, new_requests BIGINT, new_generations BIGINT, open_requests BIGINT, "
    "running_tokens BIGINT, spent_tokens BIGINT, reported_tokens BIGINT)",
    # It is one statement for the gateway, so it takes one round trip, and a frozen gateway holds no lock.
    """CREATE FUNCTION petalgate_report(
        reporter TEXT, lease_seconds INT, report key_report,
        OUT granted_requests BIGINT, OUT granted_generations BIGINT, OUT request_level DOUBLE PRECISION,
        OUT token_level DOUBLE PRECISION, OUT open_elsewhere BIGINT, OUT running_elsewhere BIGINT
    ) LANGUAGE plpgsql AS $$
    DECLARE
        bucket key_buckets;
        moment DOUBLE PRECISION;
        minutes DOUBLE PRECISION;
        counted BIGINT;
    BEGIN
        -- No request waits for the disk. A crash of the server forgets under a second of these counts.
        PERFORM set_config('synchronous_commit', 'off', true);
        INSERT INTO key_buckets VALUES (report.digest, 0, 0, 0) ON CONFLICT DO NOTHING;
        SELECT * INTO bucket FROM key_buckets WHERE digest = report.digest FOR UPDATE;
        moment := date_part('epoch', clock_timestamp());
        minutes := greatest(moment - bucket.updated, 0) / 60;

        SELECT coalesce(sum(open_requests) FILTER (WHERE gateway <> reporter AND expires > moment), 0),
            coalesce(sum(running_tokens) FILTER (WHERE gateway <> reporter AND expires > moment), 0),
            greatest(max(spent_tokens) FILTER (WHERE gateway = reporter), report.reported_tokens)
        INTO open_elsewhere, running_elsewhere, counted FROM key_leases WHERE digest = report.digest;

        request_level := greatest(bucket.requests - minutes * report.requests_per_minute, 0);
        granted_requests :=
            greatest(least(report.new_requests, floor(report.requests_per_minute - request_level)), 0);
        request_level := request_level + granted_requests;
        token_level := greatest(bucket.tokens - minutes * report.tokens_per_minute, 0)
            + greatest(report.spent_tokens - counted, 0);
        -- `least` ignores a null, which stands for no limit.
        granted_generations :=
            greatest(least(report.new_generations, report.max_concurrent - open_elsewhere - report.open_requests), 0);

        UPDATE key_buckets SET requests = request_level, tokens = token_level, updated = moment
        WHERE digest = report.digest;
        INSERT INTO key_leases VALUES (
            report.digest, reporter, report.open_requests + granted_generations, report.running_tokens,
            greatest(report.spent_tokens, counted), moment + lease_seconds
        ) ON CONFLICT (digest, gateway) DO UPDATE SET open_requests = excluded.open_requests,
            running_tokens = excluded.running_tokens, spent_tokens = excluded.spent_tokens, expires = excluded.expires;
        DELETE FROM key_leases WHERE digest = report.digest AND expires < moment - 86400;
    END $$""",
]

_REPORT = """SELECT report.digest, answer.* FROM json_populate_recordset(NULL::key_report, ?::json) AS report,
    petalgate_report(?, ?, report) AS answer"""


class LimitReport(NamedTuple):
    """One key on one gateway: its limits, what asks to be let in, and what is in use."""

    digest: str
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None
    new_requests: int
    new_generations: int
    open_requests: int
    running_tokens: int
    # Of ended requests, since the gateway started. A total can be sent twice, where an increment could not.
    spent_tokens: int
    # `spent_tokens` of the last report that was answered.
    reported_tokens: int


class LimitAnswer(NamedTuple):
    granted_requests: int
    granted_generations: int
    request_level: float
    token_level: float
    open_elsewhere: int
    running_elsewhere: int


async def report_limits(
    database: Backend, gateway_id: str, reports: Sequence[LimitReport]
) -> dict[str, LimitAnswer]:
    """Counts and decides atomically for each key, and returns the answers by digest."""
    # Every gateway locks the keys in one order.
    rows = orjson.dumps([report._asdict() for report in sorted(reports)]).decode()
    answers = await database.execute(_REPORT, (rows, gateway_id, LEASE_SECONDS))
    return {digest: LimitAnswer(*answer) for digest, *answer in answers}
