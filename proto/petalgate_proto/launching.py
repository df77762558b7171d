"""The options of the commands that start several processes, and what they work out before they do."""

from pydantic import Field

from petalgate_proto import values
from petalgate_proto.settings import GatewayOptions, Settings, WorkerOptions
from petalgate_proto.values import UserPath


class UpSettings(GatewayOptions, WorkerOptions):
    workers: int = Field(default=2, ge=1, le=64)
    """Worker processes."""
    nodes: int = Field(default=2, ge=0, le=64)
    """Spans that the model is cut into; 0 keeps the blocks in each worker."""
    replicas: int = Field(default=1, ge=1, le=16)
    """Nodes per span."""
    logdir: UserPath | None = None
    """Folder for one log file per process. Default: the user's log folder."""


class Share(Settings):
    """What `up` gives one process."""

    device: str
    max_memory: int
    blocks: values.Span | None = None


class Plan(Settings):
    """How `up` spreads a model over this machine."""

    revision: str | None
    workers: tuple[Share, ...]
    nodes: tuple[Share, ...]
