"""The gateway's running totals over the last two minutes, so that a chart is whole as soon as it is opened."""

import time
from collections import deque

from pydantic import BaseModel

from petalgate.pool.metrics import GatewayMetrics, sum_samples

_PERIOD_SECONDS = 1
# Two minutes, and the seconds before them over which a chart takes its first mean.
_MAX_SAMPLES = 126


class Totals(BaseModel):
    """Since the gateway started."""

    requests: int
    prompt_tokens: int
    completion_tokens: int
    first_tokens: int
    first_token_seconds: float
    token_gaps: int
    token_gap_seconds: float


class LoadSample(BaseModel):
    time: float
    queued: int
    totals: Totals


class LoadHistory:
    """Keeps a sample a second. `WorkerPool` calls it more often than that, on the event loop."""

    def __init__(self) -> None:
        self.samples: deque[LoadSample] = deque(maxlen=_MAX_SAMPLES)
        self._due = 0.0

    def update(self, metrics: GatewayMetrics, queued: int) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + _PERIOD_SECONDS
            self.samples.append(LoadSample(time=time.time(), queued=queued, totals=read_totals(metrics)))


def read_totals(metrics: GatewayMetrics) -> Totals:
    return Totals(
        requests=int(sum_samples(metrics.generations, "_total")),
        prompt_tokens=int(sum_samples(metrics.prompt_tokens, "_total")),
        completion_tokens=int(sum_samples(metrics.completion_tokens, "_total")),
        first_tokens=int(sum_samples(metrics.first_token, "_count")),
        first_token_seconds=sum_samples(metrics.first_token, "_sum"),
        token_gaps=int(sum_samples(metrics.between_tokens, "_count")),
        token_gap_seconds=sum_samples(metrics.between_tokens, "_sum"),
    )
