"""The `petalgate` command."""

import sys

import click

from petalgate.cli.backup import BACKUP_COMMANDS
from petalgate.cli.bench import BENCH_COMMANDS
from petalgate.cli.database import DATABASE_COMMANDS
from petalgate.cli.keys import KEY_COMMANDS
from petalgate.cli.launch import LAUNCH_COMMANDS
from petalgate.cli.models import MODEL_COMMANDS
from petalgate.cli.options import CommandTable, command
from petalgate.cli.terminal.commands import TERMINAL_COMMANDS
from petalgate_common.config.settings import GatewaySettings, NodeSettings, WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_common.process import ERROR_PREFIX
from petalgate_common.roles import exec_role


def _gateway(settings: GatewaySettings) -> None:
    """Serve the OpenAI API from a pool of workers.

    \b
    Example: petalgate gateway --worker 127.0.0.1:50051
    """
    exec_role("gateway", settings)


def _worker(settings: WorkerSettings) -> None:
    """Generate tokens for gateways, through a swarm or alone.

    \b
    Example: petalgate worker --model HuggingFaceTB/SmolLM2-360M-Instruct --local --gateway http://127.0.0.1:8000
    """
    exec_role("worker", settings)


def _node(settings: NodeSettings) -> None:
    """Serve a span of a model's blocks to a swarm. Without --peer it starts a new swarm.

    \b
    Example: petalgate node --blocks 0:16
    """
    exec_role("node", settings)


COMMANDS: CommandTable = {
    **LAUNCH_COMMANDS,
    "gateway": (GatewaySettings, _gateway),
    "worker": (WorkerSettings, _worker),
    "node": (NodeSettings, _node),
    **TERMINAL_COMMANDS,
    **BACKUP_COMMANDS,
}


GROUPS = {
    "bench": (BENCH_COMMANDS, "Measure a server, or the transport alone.\n\nExample: petalgate bench serve"),
    "database": (
        DATABASE_COMMANDS,
        "Move to PostgreSQL.\n\nExample: petalgate database import --database postgresql://127.0.0.1/petalgate",
    ),
    "keys": (
        KEY_COMMANDS,
        "Make, change and revoke API keys, and show their usage.\n\nExample: petalgate keys create laptop",
    ),
    "models": (
        MODEL_COMMANDS,
        "Load and unload a running cluster's models.\n\nExample: petalgate models list",
    ),
}


def root_command() -> click.Group:
    tables = [COMMANDS, *(table for table, _ in GROUPS.values())]
    keys = {key for table in tables for kind, _ in table.values() for key in kind.model_fields}

    def commands(table: CommandTable) -> list[click.Command]:
        return [command(name, kind, run, keys) for name, (kind, run) in table.items()]

    groups = [click.Group(name, commands(table), help=text) for name, (table, text) in GROUPS.items()]
    return click.Group(
        "petalgate",
        commands=[*commands(COMMANDS), *groups],
        help="Serve a model that is split over several machines behind the OpenAI API.\n\nExample: petalgate up",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def main() -> None:
    try:
        click.version_option(package_name="petalgate")(root_command())(prog_name="petalgate")
    except StartupError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
