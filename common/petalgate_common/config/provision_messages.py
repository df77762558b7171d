"""What a launcher asks of its `prepare` and `fetch` processes, and what `prepare` answers."""

from typing import Literal

from petalgate_common.cluster.model_messages import ModelKind, ModelOffer
from petalgate_common.config import values
from petalgate_common.config.settings import ProcessOptions, Settings, WorkerOptions
from petalgate_common.config.values import Dtype, KvDtype, Quantize, UserPath
from petalgate_common.model_store.store import FileName, ModelStore


class ResourceRequest(Settings):
    """What one process asks for, where that differs from its machine's options."""

    blocks: values.Span | None = None
    device: values.Device | None = None
    dtype: Dtype | None = None
    quantize: Quantize | None = None
    kv_dtype: KvDtype | None = None
    max_memory: values.Size | None = None
    threads: values.Count | None = None


class Allocation(Settings):
    """What one process is given."""

    device: str
    max_memory: int
    blocks: values.Span | None = None


class MemoryBudget(Settings):
    """What a machine's other models leave for one. The default is that of a model that is alone."""

    # By device: the weights and KV caches of the others, and the memory that is left once their caches are full.
    taken_bytes: dict[str, int] = {}
    left_bytes: dict[str, int] = {}
    # Its part of what is left, and the number of models that are to have the rest.
    share: float = 1
    later_models: int = 0
    # What it was given at the last start.
    earlier_bytes: int | None = None
    # The model's own --max-memory.
    limit_bytes: int | None = None

    def without_reserve(self) -> "MemoryBudget":
        """All that the running models leave, for a model that needs more than its share."""
        return self.model_copy(update={"share": 1, "later_models": 0, "earlier_bytes": None})


class DeviceMemory(Settings):
    """What one model takes of one device."""

    # Before its processes start.
    free_bytes: int
    # What it was allowed for weights and KV caches, and what those take when the caches are full.
    usable_bytes: int
    taken_bytes: int
    overhead_bytes: int


class MachinePlan(Settings):
    """How a machine's part of a model is spread over its processes."""

    revision: str | None
    num_blocks: int
    workers: tuple[Allocation, ...]
    nodes: tuple[Allocation, ...]
    kind: ModelKind = "chat"
    # Of the whole model.
    weight_bytes: int = 0
    # Of the files of weights that this machine needs, whether or not it has them yet.
    download_bytes: int = 0
    memory: dict[str, DeviceMemory] = {}

    @property
    def spans(self) -> tuple[tuple[int, int], ...]:
        return tuple(node.blocks for node in self.nodes if node.blocks)


class JoinParams(Settings):
    """Where a machine of a cluster keeps its model files, and whom it asks for them."""

    # This machine's id and its store. These field names are those of the first release, and must stay.
    machine: str
    shelf: ModelStore
    # The blocks that it chose on its last run, and how many the model had.
    chosen: tuple[values.Span, int] | None = None
    # The rest is for machines other than the gateway's.
    gateway: str | None = None
    tls_ca: UserPath | None = None
    card_digest: str | None = None
    # Whether a failed download is retried, instead of raised.
    patient: bool = False
    # See `ModelOrder.key`.
    model_key: str = ""


class PrepareRequest(WorkerOptions):
    """The input of `python -m petalgate_worker prepare`, which answers with lines of `PrepareReply`."""

    workers: tuple[ResourceRequest, ...] = (ResourceRequest(),)
    # Either all name their blocks, or `blocks` is cut among them.
    nodes: tuple[ResourceRequest, ...] = (ResourceRequest(),)
    replicas: int = 1
    blocks: values.Span | None = None
    local: bool = False
    # None on a machine that is in no cluster.
    enrolment: JoinParams | None = None
    # "plan" only makes an offer, and "pull" only downloads the whole model.
    task: Literal["serve", "plan", "pull"] = "serve"
    budget: MemoryBudget = MemoryBudget()
    download_log: UserPath | None = None


class PrepareReply(Settings):
    """A plan comes before the download of its weights."""

    plan: MachinePlan | None = None
    offer: ModelOffer | None = None


class FetchRequest(ProcessOptions):
    """The input of `python -m petalgate_worker fetch`: a file to get from the hub for another machine."""

    shelf: ModelStore
    name: FileName
    download_log: UserPath | None = None
