"""The gateway's Prometheus metrics. No label holds a client's text."""

import time

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram

from petalgate.pool.generation import Generation
from petalgate.pool.request_history import RequestHistory

_WAIT_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_TOKEN_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15, 60)


class GatewayMetrics:
    """Owns the registry of the gateway's own counters and histograms, and its recent requests.

    Updated on the event loop.
    """

    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.history = RequestHistory()

        def counter(name: str, text: str, labels: tuple[str, ...] = ("model",)) -> Counter:
            return Counter(name, text, labels, "petalgate", registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _WAIT_BUCKETS) -> Histogram:
            return Histogram(name, text, ["model"], "petalgate", registry=self.registry, buckets=buckets)

        self.requests = counter("requests", "HTTP requests that have ended.", ("route", "method", "status"))
        self.generations = counter("generations", "Requests that a worker accepted.")
        self.failures = counter("generation_failures", "Accepted requests that ended in an error.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.completion_tokens = counter("completion_tokens", "Generated tokens.")
        self.moves = counter("moves", "Requests that were moved from a lost worker.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = histogram(
            "time_between_tokens_seconds", "Between a request's deliveries of tokens.", _TOKEN_BUCKETS
        )
        self.queue_wait = histogram("queue_wait_seconds", "Wait for a worker with room.")

    def add_model(self, model: str) -> None:
        """Starts the model's series at 0, since Prometheus sees no increase in one that first appears at 1."""
        requests = self.generations, self.failures, self.moves
        tokens = self.prompt_tokens, self.cached_tokens, self.completion_tokens
        for metric in (*requests, *tokens, self.first_token, self.between_tokens, self.queue_wait):
            metric.labels(model)


def sum_samples(metric: Counter | Histogram, suffix: str) -> float:
    """Over all labels. The suffix is `_total`, `_sum` or `_count`."""
    return sum(s.value for family in metric.collect() for s in family.samples if s.name.endswith(suffix))


class GenerationMetrics:
    """Counts and times one generation."""

    def __init__(self, metrics: GatewayMetrics, generation: Generation) -> None:
        self._metrics = metrics
        self._generation = generation
        self._tokens = metrics.completion_tokens.labels(generation.model)
        self._between_tokens = metrics.between_tokens.labels(generation.model)
        self._next_histogram = metrics.first_token.labels(generation.model)
        self._since = time.monotonic()
        self._accepted = False
        self._token_count = 0
        # When the first tokens came, and how many they were.
        self._first: tuple[float, int] | None = None

    def record_response(self, tokens: int) -> None:
        if not self._accepted:
            self._accepted = True
            self._metrics.generations.labels(self._generation.model).inc()
            self._metrics.prompt_tokens.labels(self._generation.model).inc(self._generation.prompt_tokens)
        if tokens:
            now = time.monotonic()
            self._tokens.inc(tokens)
            self._token_count += tokens
            self._first = self._first or (now, tokens)
            self._next_histogram.observe(now - self._since)
            self._next_histogram, self._since = self._between_tokens, now

    def stop(self, *, failed: bool) -> None:
        self._metrics.cached_tokens.labels(self._generation.model).inc(self._generation.cached_tokens)
        self._metrics.failures.labels(self._generation.model).inc(failed and self._accepted)
        generation, stats = self._generation, self._generation.stats
        if generation.prompt_tokens:
            stats.prompt_tokens = (stats.prompt_tokens or 0) + generation.prompt_tokens
        if self._accepted:
            stats.completion_tokens = (stats.completion_tokens or 0) + self._token_count
            stats.cached_tokens = (stats.cached_tokens or 0) + generation.cached_tokens
        if self._first:
            first_at, first_tokens = self._first
            stats.first_token_at = stats.first_token_at or first_at
            if self._since > first_at:
                stats.tokens_per_second = (self._token_count - first_tokens) / (self._since - first_at)
