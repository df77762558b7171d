"""What the gateway counts and times. No label is a client's text."""

import time

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram

from petalgate.pool.generation import Generation

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_GAPS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15, 60)


class Meters:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()

        def counter(name: str, text: str, labels: tuple[str, ...] = ("model",)) -> Counter:
            return Counter(name, text, labels, "petalgate", registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, ["model"], "petalgate", registry=self.registry, buckets=buckets)

        self.requests = counter("requests", "HTTP requests that have ended.", ("route", "method", "status"))
        self.generations = counter("generations", "Requests that a worker accepted.")
        self.failures = counter("generation_failures", "Accepted requests that ended in an error.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of accepted prompts.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.completion_tokens = counter("completion_tokens", "Generated tokens.")
        self.moves = counter("moves", "Requests that were moved from a lost worker.")
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _WAITS
        )
        self.gap = histogram(
            "time_between_tokens_seconds", "Between a request's deliveries of tokens.", _GAPS
        )
        self.queue_wait = histogram("queue_wait_seconds", "Wait for a worker with room.", _WAITS)

    def introduce(self, model: str) -> None:
        """A series that first appears at 1 shows no increase."""
        for counter in (
            self.generations,
            self.failures,
            self.prompt_tokens,
            self.cached_tokens,
            self.completion_tokens,
            self.moves,
        ):
            counter.labels(model)
        for histogram in (self.first_token, self.gap, self.queue_wait):
            histogram.labels(model)


def total(meter: Counter | Histogram, suffix: str) -> float:
    """Over all labels. The suffix is `_total`, `_sum` or `_count`."""
    return sum(s.value for family in meter.collect() for s in family.samples if s.name.endswith(suffix))


class Stopwatch:
    """One generation's part in the meters."""

    def __init__(self, meters: Meters, generation: Generation) -> None:
        self._meters = meters
        self._generation = generation
        self._tokens = meters.completion_tokens.labels(generation.model)
        self._gap = meters.gap.labels(generation.model)
        self._next = meters.first_token.labels(generation.model)
        self._since = time.monotonic()
        self._accepted = False

    def heard(self, tokens: int) -> None:
        if not self._accepted:
            self._accepted = True
            self._meters.generations.labels(self._generation.model).inc()
            self._meters.prompt_tokens.labels(self._generation.model).inc(self._generation.prompt_tokens)
        if tokens:
            now = time.monotonic()
            self._tokens.inc(tokens)
            self._next.observe(now - self._since)
            self._next, self._since = self._gap, now

    def stop(self, *, failed: bool) -> None:
        self._meters.cached_tokens.labels(self._generation.model).inc(self._generation.cached_tokens)
        self._meters.failures.labels(self._generation.model).inc(failed and self._accepted)
