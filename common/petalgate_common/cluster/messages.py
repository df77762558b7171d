"""What the machines of a cluster tell one another through the gateway's /cluster/ routes."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from petalgate_proto import values
from petalgate_proto.shelf import MAX_FILES, Content, FileName, Manifest

# A machine that has not reported for this long is forgotten, and its blocks count as unheld.
LEASE_SECONDS = 10
PROBE_SECONDS = 3
# The endpoint at which a machine hands out the model's files.
FILES = "files"
_MAX_PROCESSES = 2048
_MAX_BLOCKS = 4096

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["none", "int8", "nf4"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "int8"]
_MachineId = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
# An empty host stands for whichever host the gateway is reached at.
Endpoint = tuple[
    Annotated[str, Field(pattern=r"^[\w.:-]*$", max_length=253)], Annotated[int, Field(ge=1, le=65535)]
]
_Endpoints = Annotated[dict[Annotated[str, Field(max_length=40)], Endpoint], Field(max_length=_MAX_PROCESSES)]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Defaults(Message):
    """Options that a machine takes from the gateway's unless it is given its own."""

    dtype: Dtype
    quantize: Quantize
    max_context: int | None = Field(ge=2)
    kv_dtype: KvDtype = "auto"


class Card(Message):
    """What the cluster serves. The gateway's machine decides it."""

    manifest: Manifest
    # Each worker holds all the blocks, and there is no swarm.
    local: bool
    dht_prefix: values.DhtPrefix | None
    chat_template: str | None
    defaults: Defaults

    def digest(self) -> str:
        # A machine of a release without --kv-dtype must arrive at the same digest. Nodes may differ in it.
        return hashlib.sha256(self.model_dump_json(exclude={"defaults": {"kv_dtype"}}).encode()).hexdigest()


class Greeting(Message):
    """Every version must be able to read this."""

    version: str
    time: float = Field(allow_inf_nan=False)


class Machine(Message):
    id: _MachineId
    # Of the card that its spans and files belong to.
    card_digest: str | None = Field(default=None, max_length=64)
    # Set by the gateway's own machine.
    join_url: values.HttpUrl | None = None
    # By process, once it listens.
    endpoints: _Endpoints = {}
    # None while the machine has not settled them; a claim of its own then stands.
    spans: tuple[values.Span, ...] | None = Field(default=None, max_length=_MAX_PROCESSES)
    peers: tuple[values.Multiaddr, ...] = Field(default=(), max_length=_MAX_PROCESSES)
    files: dict[FileName, Content] = Field(default={}, max_length=MAX_FILES)
    # It chose its blocks itself, and takes those of `News.blocks` in their place.
    movable: bool = False


def extent(spans: Sequence[tuple[int, int]] | None) -> tuple[int, int] | None:
    """From the first of these blocks to the last."""
    return (min(start for start, _ in spans), max(stop for _, stop in spans)) if spans else None


class News(Message):
    """The answer to a machine's report."""

    card_digest: str | None
    # The other machines' nodes.
    peers: tuple[values.Multiaddr, ...]
    # The span that a movable machine is to hold instead of its own.
    blocks: values.Span | None = None


class Listing(Message):
    card_digest: str | None
    machines: tuple[Machine, ...]


class Claim(Message):
    machine: _MachineId
    num_blocks: int = Field(ge=1)
    # The context length that it has room for with 1, 2, ... `num_blocks` blocks.
    context_lengths: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...] = Field(
        default=(), max_length=_MAX_BLOCKS
    )


class Grant(Message):
    blocks: values.Span


class Probe(Message):
    endpoints: _Endpoints


class Findings(Message):
    # Why an endpoint could not be reached, by its name.
    failures: dict[str, str]
