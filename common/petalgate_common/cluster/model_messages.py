"""How the gateway and the launchers agree on the set of models.

Each launcher posts a `MachineReport` to /cluster/models about once a second, and gets `ModelOrders` back. Both hold
the whole state, so a lost message or a restart of either side needs no repair.
"""

import hashlib
from typing import Annotated, Literal

from pydantic import Field

from petalgate_common.cluster.messages import ClusterMessage
from petalgate_common.config import values

MAX_MODELS = 64
MAX_STORED_MODELS = 256
MAX_PROBLEM_CHARACTERS = 4000

ModelKind = Literal["chat", "embedding", "rerank"]
ModelName = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=1024)]
_Bytes = Annotated[int, Field(ge=0, lt=2**63)]
# "plan" asks for a `ModelOffer`.
Action = Literal["plan", "serve", "pull", "remove"]
InstanceState = Literal[
    "planning", "planned", "downloading", "starting", "serving", "stopping", "done", "failed"
]


def model_key(model: str) -> str:
    """Stands for a model's name in paths and URLs."""
    return hashlib.sha256(model.encode()).hexdigest()[:16]


class ModelOptions(ClusterMessage):
    """What one model is loaded with. None leaves a value to the machine's options."""

    revision: str | None = Field(default=None, max_length=200)
    quantize: values.Quantize | None = None
    max_context: int | None = Field(default=None, ge=2, lt=2**40)
    max_memory: values.Size | None = Field(default=None, lt=2**63)


class ModelOffer(ClusterMessage):
    """What a machine could hold of a model, in the memory that its other models leave."""

    kind: ModelKind
    num_blocks: int = Field(ge=1, le=4096)
    # The context length that it has room for with 1, 2, ... blocks. It ends before the first number that does not fit.
    context_lengths: tuple[Annotated[int, Field(ge=0, lt=2**40)], ...] = Field(max_length=4096)
    # It holds all the blocks or none.
    whole: bool
    workers: int = Field(ge=0)
    # Whether its workers fit, with no blocks beside them.
    workers_fit: bool
    # Of the whole model, with this machine's workers.
    weight_bytes: _Bytes
    overhead_bytes: _Bytes
    # What weights and KV caches could take.
    free_bytes: _Bytes


class ModelOrder(ClusterMessage):
    """What a machine is to do for one model. A model that has no order is to be stopped."""

    # Empty from a gateway that serves only what /cluster/card names.
    model: str = ""
    # Empty for the first --model of `up`, which has the routes and folders that a release knows.
    key: str = Field(default="", pattern=r"^([0-9a-f]{16})?$")
    # New at each load, pull or removal.
    run: str = ""
    action: Action = "serve"
    options: ModelOptions = ModelOptions()
    # Without `planned`, a machine chooses its blocks as `join` does. With it and no `blocks`, it runs only workers.
    planned: bool = False
    blocks: values.Span | None = None
    # An admin or a request waits for it, so a failure is reported and not waited out.
    loading: bool = False
    # 0 if they are not yet known.
    weight_bytes: _Bytes = 0
    # The model is served without this machine.
    ready: bool = False


class ModelOrders(ClusterMessage):
    # False from a gateway that no launcher runs.
    managed: bool = True
    orders: tuple[ModelOrder, ...] = ()


class InstanceReport(ClusterMessage):
    """How far one machine has come with one order."""

    model: str = Field(default="", max_length=1024)
    key: str = Field(default="", max_length=16)
    run: str = Field(default="", max_length=16)
    state: InstanceState
    problem: str = Field(default="", max_length=MAX_PROBLEM_CHARACTERS)
    kind: ModelKind | None = None
    offer: ModelOffer | None = None
    weight_bytes: _Bytes = 0
    spans: tuple[values.Span, ...] = Field(default=(), max_length=2048)
    memory_bytes: _Bytes = 0
    download_bytes: _Bytes = 0
    # The gRPC addresses of the workers on the gateway's own machine. The others register themselves.
    workers: tuple[values.GrpcAddress, ...] = Field(default=(), max_length=256)


class DiskUse(ClusterMessage):
    # Of all the model's files on this machine, and of those that Petalgate fetched.
    total_bytes: _Bytes = 0
    fetched_bytes: _Bytes = 0


class MachineReport(ClusterMessage):
    id: str = Field(pattern=r"^[0-9a-f]{16}$")
    host: str = Field(max_length=253)
    version: str = Field(default="", max_length=64)
    runs_gateway: bool = False
    instances: tuple[InstanceReport, ...] = Field(default=(), max_length=2 * MAX_MODELS)
    disk: dict[ModelName, DiskUse] = Field(default={}, max_length=MAX_STORED_MODELS)
