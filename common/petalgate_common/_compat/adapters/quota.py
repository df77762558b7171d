"""What `Quotas` reads of a `Generation`, as a protocol."""

from typing import Protocol


class Consumer(Protocol):
    prompt_tokens: int

    @property
    def usage(self) -> tuple[int, int]:
        """Prompt and reply tokens so far."""
