"""The commands that set up a machine. Each imports its work when it runs, so that `--help` is quick."""

from petalgate.cli.options import CommandTable
from petalgate_common.config.launch_settings import (
    DoctorSettings,
    JoinSettings,
    PlanSettings,
    StartSettings,
    UpSettings,
)
from petalgate_common.roles import exec_role


def _up(settings: UpSettings) -> None:
    """Start and supervise a gateway, workers and a private swarm. With --host, other machines can join.

    \b
    Example: petalgate up --model HuggingFaceTB/SmolLM2-135M-Instruct --nodes 2 --replicas 2
    """
    from petalgate.launch.up import up

    up(settings)


def _join(settings: JoinSettings) -> None:
    """Add this machine to the cluster whose gateway is at URL. `up --host` prints the whole command.

    The --dtype, --quantize, --kv-dtype, --max-context and --chat-template of that `up` are the defaults here.

    \b
    Example: petalgate join http://10.0.0.1:8000 --secret SECRET --max-memory 16G
    """
    from petalgate.launch.join import join

    join(settings)


def _start(settings: StartSettings) -> None:
    """Start and supervise those entries of a cluster's TOML FILE whose address is this machine's.

    \b
    Example: petalgate start cluster.toml
    """
    from petalgate.launch.start import start

    start(settings)


def _plan(settings: PlanSettings) -> None:
    """Say whether MODEL fits on some machines, and how, without downloading its weights.

    \b
    Example: petalgate plan HuggingFaceTB/SmolLM2-360M-Instruct --memory 24G,16G,8G
    """
    exec_role("plan", settings)


def _doctor(settings: DoctorSettings) -> None:
    """Check this machine's devices and kernels. Exits with 1 if --device cannot serve.

    \b
    Example: petalgate doctor --device cuda
    """
    exec_role("doctor", settings)


LAUNCH_COMMANDS: CommandTable = {
    "up": (UpSettings, _up),
    "join": (JoinSettings, _join),
    "start": (StartSettings, _start),
    "plan": (PlanSettings, _plan),
    "doctor": (DoctorSettings, _doctor),
}
