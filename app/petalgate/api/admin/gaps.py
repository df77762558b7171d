"""The blocks of a model that no node serves, and the command that fills each range of them."""

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from petalgate.cluster.machine_state import SECRET_FILE
from petalgate.pool.node_tracker import host_of
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.config.values import is_loopback
from petalgate_proto.v1 import worker_pb2 as pb


class Gap(BaseModel):
    blocks: tuple[int, int]
    command: str
    # Where to run the command, and where the cluster secret is.
    note: str = ""


@dataclass(frozen=True)
class JoinOptions:
    """How a process gets into this cluster."""

    # The gateway's own URL, if `petalgate join` works with it.
    url: str | None = None
    has_secret: bool = False
    # On the gateway's machine, if a file is known to hold the secret.
    secret_file: Path | None = None
    # `petalgate join --blocks` applies to the cluster's first model only.
    one_chat_model: bool = True


def find_secret_file(settings: GatewaySettings) -> Path | None:
    if settings.secret_file:
        return settings.secret_file.absolute()
    # `up` hands its gateway the secret itself, and not the file in which it keeps it.
    path = settings.data_dir / SECRET_FILE
    with contextlib.suppress(OSError, ValueError):
        if settings.secret and path.read_text("utf-8-sig").strip() == settings.secret:
            return path.absolute()
    return None


def find_gaps(workers: Sequence[pb.WorkerState], options: JoinOptions) -> list[Gap]:
    """The blocks for which none of these workers, which are one model's, has a node."""
    missing = [[(gap.start, gap.end) for gap in worker.missing_blocks] for worker in workers]
    end = max((last for gaps in missing for _, last in gaps), default=0)
    ranges = uncovered_ranges((reached for gaps in missing for reached in uncovered_ranges(gaps, end)), end)
    if not ranges:
        return []
    words, place = (["join", options.url], "") if options.url else _node_command(workers)
    secret, where = _secret_option(options)
    command, note = f"petalgate {shlex.join(words)}{secret}", f"{place} {where}".strip()
    names_blocks = options.one_chat_model or not options.url
    return [
        Gap(blocks=(a, b), command=command + f" --blocks {a}:{b}" * names_blocks, note=note)
        for a, b in ranges
    ]


def _node_command(workers: Sequence[pb.WorkerState]) -> tuple[list[str], str]:
    """Its words, and where to run it."""
    swarm = next((worker.swarm for worker in workers if worker.HasField("swarm")), pb.SwarmState())
    words = ["node", "--model", workers[0].model]
    words += ["--revision", swarm.revision] * bool(swarm.revision)
    words += ["--dht-prefix", swarm.dht_prefix] * bool(swarm.dht_prefix)
    nodes = [node.address for worker in workers for node in worker.nodes if not node.draining]
    # A worker adopts a node that dials it.
    if not (peer := next(filter(None, [*nodes, *swarm.addresses]), None)):
        return words, (
            "No node is left to join through. Run it where the last one ran, with the same --data-dir, "
            "--listen and --peer-dir, and the worker finds it there."
        )
    if is_loopback(host_of(peer)):
        return [
            *words,
            "--peer",
            peer,
        ], "Run it on the worker's machine, since the peer's address is loopback."
    return [*words, "--peer", peer], "Add --listen with the address of the machine that runs it."


def _secret_option(options: JoinOptions) -> tuple[str, str]:
    """As shell text, and where the secret is. The secret itself never leaves the process."""
    if options.secret_file:
        return f" --secret-file {shlex.quote(str(options.secret_file))}", (
            f"The cluster secret is in {options.secret_file} on the gateway's machine. "
            "On another machine, give the path of a copy."
        )
    if options.has_secret:
        return ' --secret "$PETALGATE_SECRET"', (
            "First set PETALGATE_SECRET to the cluster secret that the gateway was started with."
        )
    return "", ""
