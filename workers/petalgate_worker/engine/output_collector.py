"""What a sequence sees of its request."""

from petalgate_common.delta_queue import DeltaQueue
from petalgate_worker.engine.request import Delta, Request


class RequestOutputCollector(DeltaQueue[Delta]):
    """Sequences publish their deltas here, and the request's gRPC handler reads them."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self.request = request
