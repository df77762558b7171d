"""How long a route's steps take: a fixed part, mostly round trips and reading weights, and a part per token."""

# Steps of up to this many tokens measure the fixed part; larger ones measure the part per token.
_SMALL_TOKENS = 24
_WEIGHT = 0.2


class StepCostModel:
    """A line through two moving averages of (tokens, seconds): of small steps, and of large ones."""

    def __init__(self) -> None:
        self._small: tuple[float, float] | None = None
        self._large: tuple[float, float] | None = None

    def record(self, tokens: int, seconds: float, *, chunked: bool = False) -> None:
        """`chunked`: the step held a chunk of a long prompt, which costs more than its size suggests."""
        if tokens <= _SMALL_TOKENS and not chunked:
            self._small = _blend(self._small, tokens, seconds)
        else:
            self._large = _blend(self._large, tokens, seconds)

    @property
    def token_seconds(self) -> float:
        """What one more token of prefill costs. Never less than a thousandth of a step, which is noise."""
        if self._small and self._large:
            (few, short), (many, long) = self._small, self._large
            return max((long - short) / max(many - few, 1), short / 1000)
        tokens, seconds = self._small or self._large or (1, 1)
        return seconds / (tokens + _SMALL_TOKENS)

    def seconds(self, tokens: int) -> float:
        known, seconds = self._small or self._large or (1, 1)
        return max(seconds + (tokens - known) * self.token_seconds, self.token_seconds)


def _blend(mean: tuple[float, float] | None, tokens: int, seconds: float) -> tuple[float, float]:
    old_tokens, old_seconds = mean or (tokens, seconds)
    seconds = max(seconds, 1e-6)
    return old_tokens + _WEIGHT * (tokens - old_tokens), old_seconds + _WEIGHT * (seconds - old_seconds)
