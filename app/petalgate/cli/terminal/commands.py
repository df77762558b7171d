"""The commands for a running gateway. Each imports its work when it runs, so that the others start quickly."""

from collections.abc import Callable
from typing import Any

from petalgate.terminal.settings import ChatSettings, StatusSettings
from petalgate_proto.settings import Settings


def _status(settings: StatusSettings) -> None:
    """Show which node holds which blocks. Exits with 1 if a model cannot be served.

    \b
    Example: petalgate status --watch
    """
    from petalgate.terminal.status import status

    status(settings)


def _chat(settings: ChatSettings) -> None:
    """Chat with a gateway's model. Ctrl-C stops a reply, and Ctrl-D leaves.

    Given PROMPT, or text on standard input, it prints one reply and nothing else.

    \b
    Example: petalgate chat
    Example: head -n 5 README.md | petalgate chat "Sum this up in one line."
    """
    from petalgate.terminal.chat import chat

    chat(settings)


TERMINAL_COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "status": (StatusSettings, _status),
    "chat": (ChatSettings, _chat),
}
