"""What the machines of a cluster tell one another through the gateway's /cluster/ routes.

The routes and the fields `card_digest` call a `ClusterConfig` a card.
"""

import hashlib
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from petalgate_common.config import values
from petalgate_common.model_store.store import MAX_FILES, FileInfo, FileName, Manifest

# A machine that has not reported for this long is forgotten, and its blocks count as unheld.
LEASE_SECONDS = 10
PROBE_SECONDS = 3
# The endpoint at which a machine serves the model's files.
FILE_SERVER = "files"
_MAX_PROCESSES = 2048
_MAX_BLOCKS = 4096

_MachineId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
# An empty host stands for whichever host the gateway is reached at.
Endpoint = tuple[
    Annotated[str, Field(pattern=r"^[\w.:-]*$", max_length=253)], Annotated[int, Field(ge=1, le=65535)]
]
_Endpoints = Annotated[dict[Annotated[str, Field(max_length=40)], Endpoint], Field(max_length=_MAX_PROCESSES)]


class ClusterMessage(BaseModel):
    model_config = ConfigDict(frozen=True)


class ClusterDefaults(ClusterMessage):
    """Options that a machine takes from the gateway's unless it is given its own."""

    dtype: values.Dtype
    quantize: values.Quantize
    max_context: int | None = Field(ge=2)
    kv_dtype: values.KvDtype = "auto"
    tool_format: values.ToolFormatName = "auto"
    reasoning_format: values.ReasoningFormatName = "auto"


class ClusterConfig(ClusterMessage):
    """What the cluster serves. The gateway's machine decides it."""

    manifest: Manifest
    # Each worker holds all the blocks, and there is no swarm.
    local: bool
    dht_prefix: values.DhtPrefix | None
    chat_template: str | None
    defaults: ClusterDefaults

    def digest(self) -> str:
        # A machine of a release without these options must arrive at the same digest. Nodes may differ in the first.
        unset = (key for key in ("tool_format", "reasoning_format") if getattr(self.defaults, key) == "auto")
        return hashlib.sha256(
            self.model_dump_json(exclude={"defaults": {"kv_dtype", *unset}}).encode()
        ).hexdigest()


class VersionInfo(ClusterMessage):
    """The gateway's version and clock. Every release must be able to read this."""

    version: str
    time: float = Field(allow_inf_nan=False)


class MachineInfo(ClusterMessage):
    """A heartbeat: what one machine holds, and where it listens."""

    id: _MachineId
    # The digest of the config that its spans and files belong to.
    card_digest: str | None = Field(default=None, max_length=64)
    # Set by the gateway's own machine.
    join_url: values.HttpUrl | None = None
    # By process, once it listens.
    endpoints: _Endpoints = {}
    # None until the machine has planned its blocks; the gateway keeps those that it granted meanwhile.
    spans: tuple[values.Span, ...] | None = Field(default=None, max_length=_MAX_PROCESSES)
    peers: tuple[values.Multiaddr, ...] = Field(default=(), max_length=_MAX_PROCESSES)
    files: dict[FileName, FileInfo] = Field(default={}, max_length=MAX_FILES)
    # It chose its blocks itself, and takes those of `HeartbeatReply.blocks` in their place.
    movable: bool = False


def enclosing_span(spans: Sequence[tuple[int, int]] | None) -> tuple[int, int] | None:
    """From the first of these blocks to the last."""
    return (min(start for start, _ in spans), max(stop for _, stop in spans)) if spans else None


class HeartbeatReply(ClusterMessage):
    card_digest: str | None
    # The other machines' nodes.
    peers: tuple[values.Multiaddr, ...]
    # The span that a movable machine is to hold instead of its own.
    blocks: values.Span | None = None


class MachineList(ClusterMessage):
    card_digest: str | None
    machines: tuple[MachineInfo, ...]


class BlockClaim(ClusterMessage):
    """A joining machine asks which blocks to hold."""

    machine: _MachineId
    num_blocks: int = Field(ge=1)
    # The context length that it has room for with 1, 2, ... `num_blocks` blocks.
    context_lengths: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...] = Field(
        default=(), max_length=_MAX_BLOCKS
    )


class BlockGrant(ClusterMessage):
    blocks: values.Span


class ProbeRequest(ClusterMessage):
    endpoints: _Endpoints


class ProbeReply(ClusterMessage):
    # Why an endpoint could not be reached, by its name.
    failures: dict[str, str]
