"""Ends a request in three places: its log line, its trace, and the list of recent requests."""

import json
import logging
import re
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from petalgate.pool.request_stats import RequestStats
from petalgate_common.logs import REQUEST_ID
from petalgate_common.tracing.tracer import open_span

# The name under which these lines have always been logged.
_log = logging.getLogger("petalgate.server.middleware.request_log")

MAX_RECENT = 1000
_API_ROUTES = ("/v1/", "/v2/", "/rerank", "/tokenize", "/detokenize")
# The values of `gen_ai.operation.name`.
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), "rerank"),
}
_SPAN_ATTRIBUTES = {
    "id": "petalgate.request_id",
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "key": "petalgate.key",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "first_token_seconds": "gen_ai.response.time_to_first_chunk",
    "queue_seconds": "petalgate.queue_seconds",
    "tokens_per_second": "petalgate.tokens_per_second",
    "moves": "petalgate.moves",
    "reason": "petalgate.reason",
}
# A client that leaves or cancels, and a takeover, are no errors of ours.
_NO_ERRORS = ("client_closed", "cancelled", "moved")
_IN_THE_MESSAGE = ("method", "route", "status", "seconds")
_BARE_WORD = re.compile(r"[\w./:@+-]+", re.ASCII)


class RequestHistory:
    """Keeps the last `MAX_RECENT` requests that were for a model, on the event loop."""

    def __init__(self) -> None:
        # As `/admin/requests` gives them, the latest to end first.
        self.recent = deque[dict[str, Any]](maxlen=MAX_RECENT)

    def open(self, stats: RequestStats, trace_context: Mapping[str, str]) -> None:
        """Holds `stats` for the caller, and starts the request's trace."""
        stats.hold()
        stats.on_end = self._end
        if _uses_model(stats):
            stats.span = open_span(f"{stats.method} {stats.route}", stats.started, trace_context)

    def _end(self, stats: RequestStats) -> None:
        now = time.monotonic()
        summary = _summarize(stats, now)
        _write_log(stats, summary)
        if stats.span:
            code = (stats.reason or "").partition(":")[0]
            # OpenTelemetry counts no 4xx as the server's error.
            failed = code and code not in _NO_ERRORS and not 400 <= stats.status < 500
            attributes = {name: summary[field] for field, name in _SPAN_ATTRIBUTES.items()} | {
                "gen_ai.operation.name": _OPERATIONS.get(stats.route),
                "gen_ai.provider.name": "petalgate",
                "error.type": code if failed else None,
            }
            stats.span.end(now, attributes, stats.reason if failed else None)
        if _uses_model(stats):
            hops: list[dict[str, Any]] = [
                {"peer_id": peer_id, "blocks": blocks, "steps": steps, "seconds": _rounded(seconds)}
                for (peer_id, *blocks), (steps, seconds) in stats.hops.items()
            ]
            hops.sort(key=lambda hop: hop["blocks"])
            self.recent.appendleft({**summary, "time": time.time() - summary["seconds"], "hops": hops})


def _uses_model(stats: RequestStats) -> bool:
    return stats.method == "POST" and stats.route.startswith(_API_ROUTES) and "{" not in stats.route


def _summarize(stats: RequestStats, now: float) -> dict[str, Any]:
    queued = stats.queue_seconds is not None
    return {
        "id": stats.id,
        "method": stats.method,
        "route": stats.route,
        "status": stats.status,
        "seconds": _rounded(now - stats.started),
        "key": stats.key,
        "model": stats.model,
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.completion_tokens,
        "cached_tokens": stats.cached_tokens,
        "queue_seconds": _rounded(stats.queue_seconds),
        "first_token_seconds": _rounded(stats.first_token_at and stats.first_token_at - stats.started),
        "tokens_per_second": _rounded(stats.tokens_per_second, 1),
        "moves": stats.worker_moves + stats.node_moves if queued else None,
        "worker_moves": stats.worker_moves if queued else None,
        "node_moves": stats.node_moves if queued else None,
        "trace_id": stats.span.trace_id if stats.span else None,
        "reason": stats.reason,
    }


def _write_log(stats: RequestStats, summary: Mapping[str, Any]) -> None:
    polled = not stats.route.startswith(_API_ROUTES) and stats.status in (200, 304, 503)
    if not _log.isEnabledFor(level := logging.DEBUG if polled else logging.INFO):
        return
    fields = {name: value for name, value in summary.items() if value is not None and name != "id"}
    details = "".join(
        f" {name}={_quoted(value)}" for name, value in fields.items() if name not in _IN_THE_MESSAGE
    )
    # A response that was taken over ends in a task that has no request id.
    token = REQUEST_ID.set(stats.id)
    head = (fields[name] for name in _IN_THE_MESSAGE)
    _log.log(level, "%s %s %d in %.2f s", *head, extra={"fields": fields, "details": details})
    REQUEST_ID.reset(token)


def _quoted(value: object) -> str:
    """A name must not pass for further fields, or for another line."""
    return str(value) if not isinstance(value, str) or _BARE_WORD.fullmatch(value) else json.dumps(value)


def _rounded(value: float | None, digits: int = 4) -> float | None:
    return None if value is None else round(value, digits)
