"""What a launcher asks of its `prepare` and `fetch` processes, and what `prepare` answers."""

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


class MachinePlan(Settings):
    """How a machine's part of a model is spread over its processes."""

    revision: str | None
    num_blocks: int
    workers: tuple[Allocation, ...]
    nodes: tuple[Allocation, ...]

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


class PrepareRequest(WorkerOptions):
    """The input of `python -m petalgate_worker prepare`, which answers with a `MachinePlan`."""

    workers: tuple[ResourceRequest, ...] = (ResourceRequest(),)
    # Either all name their blocks, or `blocks` is cut among them.
    nodes: tuple[ResourceRequest, ...] = (ResourceRequest(),)
    replicas: int = 1
    blocks: values.Span | None = None
    local: bool = False
    # None on a machine that is in no cluster.
    enrolment: JoinParams | None = None


class FetchRequest(ProcessOptions):
    """The input of `python -m petalgate_worker fetch`: a file to get from the hub for another machine."""

    shelf: ModelStore
    name: FileName
