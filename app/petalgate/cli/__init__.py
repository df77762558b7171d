"""The `petalgate` command: its subcommands, options and terminal views."""

from petalgate.cli.root import main

__all__ = ["main"]
