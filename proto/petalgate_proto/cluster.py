"""What the machines of a cluster tell one another through the gateway's /cluster/ routes."""

import hashlib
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

Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Quantize = Literal["none", "int8", "nf4"]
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


class Card(Message):
    """What the cluster serves. The gateway's machine decides it."""

    manifest: Manifest
    # Each worker holds all the blocks, and there is no swarm.
    local: bool
    dht_prefix: values.DhtPrefix | None
    chat_template: str | None
    defaults: Defaults

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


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


class News(Message):
    """The answer to a machine's report."""

    card_digest: str | None
    # The other machines' nodes.
    peers: tuple[values.Multiaddr, ...]


class Listing(Message):
    card_digest: str | None
    machines: tuple[Machine, ...]


class Claim(Message):
    machine: _MachineId
    num_blocks: int = Field(ge=1)


class Grant(Message):
    blocks: values.Span


class Probe(Message):
    endpoints: _Endpoints


class Findings(Message):
    # Why an endpoint could not be reached, by its name.
    failures: dict[str, str]
