"""Stand-ins for dissolved parts of `petalgate.api`."""

from typing import Any


def conversation_request(self: Any, options: Any, id_prefix: str, max_tokens: int | None, **rest: Any) -> Any:
    """`Dialogue.request`."""
    constraint = self.constraint()
    return options.request(id_prefix, (self.chat(),), max_tokens, constraint=constraint, **rest)
