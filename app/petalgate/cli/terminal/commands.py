"""The commands for a running gateway. Each imports its work when it runs, so that the others start quickly."""

from petalgate.cli.options import CommandTable
from petalgate.cli.terminal.settings import ChatSettings, StatusSettings


def _status(settings: StatusSettings) -> None:
    """Show each model's nodes and workers, and each process's version. Exits with 1 if a model cannot be served.

    \b
    Example: petalgate status --watch
    """
    from petalgate.cli.terminal.status import status

    status(settings)


def _chat(settings: ChatSettings) -> None:
    """Chat with a gateway's model. Ctrl-C stops a reply, and Ctrl-D leaves.

    Given PROMPT, or text on standard input, it prints one reply and nothing else.

    \b
    Example: petalgate chat
    Example: head -n 5 README.md | petalgate chat "Sum this up in one line."
    """
    from petalgate.cli.terminal.chat import chat

    chat(settings)


TERMINAL_COMMANDS: CommandTable = {
    "status": (StatusSettings, _status),
    "chat": (ChatSettings, _chat),
}
