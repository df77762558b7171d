"""Prints docs/options.md, from the settings. `make docs` writes it, and `make lint` checks it."""

from collections import defaultdict
from collections.abc import Iterator

import click

from petalgate.cli.root import root_command

HEAD = """# Options

<!-- Written by `make docs` from the settings. -->

Each option is also a variable, such as `PETALGATE_MAX_QUEUED`, and a key in the TOML file that `--config` names.
A flag beats a variable, which beats the file. [Running](running.md#options) says more.
"""


def commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def main() -> None:
    users: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, command in commands(root_command()):
        for option in command.params:
            if isinstance(option, click.Option) and option.name != "config":
                spelling = " ".join(
                    filter(None, [" / ".join(option.opts + option.secondary_opts), option.metavar])
                )
                users[spelling, option.help or ""].append(name)
    sections: dict[tuple[str, ...], list[tuple[str, str]]] = defaultdict(list)
    for option, names in users.items():
        sections[tuple(names)].append(option)
    order = [name for name, _ in commands(root_command())]
    print(HEAD, end="")
    for names in sorted(sections, key=lambda names: (order.index(names[0]), -len(names), names)):
        print(f"\n## {', '.join(f'`{name}`' for name in names)}\n\n| option | meaning |\n|---|---|")
        for spelling, text in sections[names]:
            print("| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{spelling}`", text)) + " |")


if __name__ == "__main__":
    main()
