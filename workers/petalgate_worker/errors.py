"""Why a worker refuses or ends a request. The gRPC service maps each type to a status code."""


class EngineError(Exception):
    pass


class InvalidRequestError(EngineError):
    pass


class TooLongError(EngineError):
    """The prompt and its reply do not fit in the context length."""


class OverloadedError(EngineError):
    pass


class ModelUnavailableError(EngineError):
    """The swarm cannot run the request, or this worker holds other weights."""


class DrainingError(EngineError):
    pass


class StepFailedError(EngineError):
    """A step raised an exception here; the request may succeed on another worker."""
