"""What `bench serve` found, as figures, as JSON and as a table."""

import collections
import itertools
import statistics
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from rich import box
from rich.table import Column, Table

from petalgate.bench.serve.client import RequestResult
from petalgate_common.errors import StartupError


class Percentiles(BaseModel):
    p50: float
    p95: float
    p99: float


class LevelResult(BaseModel):
    """Failed requests count in `seconds`, `requests` and `errors` only."""

    concurrency: int = Field(ge=1)
    requests: int
    seconds: float
    tokens: int
    tokens_per_second: float
    events_per_second: float
    first_token_ms: Percentiles | None
    between_tokens_ms: Percentiles | None
    # False where the server gave no usage, and each event was taken for one token.
    tokens_from_usage: bool
    errors: int
    error_messages: dict[str, int]


class SweepResult(BaseModel):
    label: str
    model: str
    load: dict[str, Any]
    levels: list[LevelResult]


def summarise(replies: list[RequestResult], concurrency: int, seconds: float) -> LevelResult:
    succeeded = [reply for reply in replies if reply.error is None]
    tokens = sum(reply.tokens for reply in succeeded)
    gaps = [b - a for reply in succeeded for a, b in itertools.pairwise(reply.text_times)]
    return LevelResult(
        concurrency=concurrency,
        requests=len(replies),
        seconds=seconds,
        tokens=tokens,
        tokens_per_second=tokens / seconds,
        events_per_second=sum(len(reply.text_times) for reply in succeeded) / seconds,
        first_token_ms=_percentiles_ms([r.text_times[0] - r.due for r in succeeded if r.text_times]),
        between_tokens_ms=_percentiles_ms(gaps),
        tokens_from_usage=all(reply.usage_tokens is not None for reply in succeeded),
        errors=len(replies) - len(succeeded),
        error_messages=collections.Counter(str(reply.error) for reply in replies if reply.error),
    )


def read_result(path: Path) -> SweepResult:
    try:
        return SweepResult.model_validate_json(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise StartupError(f"{path} is not an --output file of `petalgate bench serve`") from error


def table(result: SweepResult) -> Table:
    headers = ["clients", "tokens/s", "first token, ms\np50 / p95 / p99"]
    headers += ["between tokens, ms\np50 / p95 / p99", "errors"]
    rows = Table(*(Column(header, justify="right") for header in headers), box=box.SIMPLE_HEAD)
    for level in result.levels:
        rows.add_row(
            str(level.concurrency),
            f"{level.tokens_per_second:,.1f}",
            _cell(level.first_token_ms),
            _cell(level.between_tokens_ms),
            f"{level.errors}/{level.requests}",
        )
    return rows


def _percentiles_ms(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds, n=100, method="inclusive") if len(seconds) > 1 else seconds * 99
    return Percentiles(p50=cuts[49] * 1000, p95=cuts[94] * 1000, p99=cuts[98] * 1000)


def _cell(times: Percentiles | None) -> str:
    return " / ".join(f"{ms:.{0 if ms >= 100 else 1}f}" for _, ms in times) if times else "-"
