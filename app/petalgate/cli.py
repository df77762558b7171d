"""The `petalgate` command."""

import os
import sys
from collections.abc import Callable
from typing import Any

import click

from petalgate.access.commands import KEY_COMMANDS
from petalgate.bench.commands import BENCH_COMMANDS
from petalgate.launch.roles import role_command, role_environment
from petalgate.options import command
from petalgate_proto.launching import UpSettings
from petalgate_proto.process import ERROR_PREFIX, StartupError
from petalgate_proto.settings import GatewaySettings, NodeSettings, Settings, WorkerSettings


def _up(settings: UpSettings) -> None:
    """Start and supervise a gateway, workers and a private swarm on this machine.

    \b
    Example: petalgate up --model HuggingFaceTB/SmolLM2-135M-Instruct --nodes 2 --replicas 2
    """
    from petalgate.launch.up import up

    up(settings)


def _gateway(settings: GatewaySettings) -> None:
    """Serve the OpenAI API from a pool of workers.

    \b
    Example: petalgate gateway --worker 127.0.0.1:50051
    """
    _become("gateway", settings)


def _worker(settings: WorkerSettings) -> None:
    """Generate tokens for gateways, through a swarm or alone.

    \b
    Example: petalgate worker --model HuggingFaceTB/SmolLM2-360M-Instruct --local --gateway http://127.0.0.1:8000
    """
    _become("worker", settings)


def _node(settings: NodeSettings) -> None:
    """Serve a span of a model's blocks to a swarm. Without --peer it starts a new swarm.

    \b
    Example: petalgate node --blocks 0:16
    """
    _become("node", settings)


def _become(role: str, settings: Settings) -> None:
    os.execve(sys.executable, role_command(role), role_environment(settings))


COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "up": (UpSettings, _up),
    "gateway": (GatewaySettings, _gateway),
    "worker": (WorkerSettings, _worker),
    "node": (NodeSettings, _node),
}


GROUPS = {
    "bench": (BENCH_COMMANDS, "Measure a server, or the transport alone.\n\nExample: petalgate bench serve"),
    "keys": (KEY_COMMANDS, "Make, list and revoke API keys.\n\nExample: petalgate keys create laptop"),
}


def root_command() -> click.Group:
    tables = [COMMANDS, *(table for table, _ in GROUPS.values())]
    keys = {key for table in tables for kind, _ in table.values() for key in kind.model_fields}

    def commands(table: dict[str, tuple[type[Settings], Callable[[Any], None]]]) -> list[click.Command]:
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
