"""Why the engine refuses or ends a request."""


class EngineError(Exception):
    pass


class InvalidRequestError(EngineError):
    pass


class TooLongError(EngineError):
    pass


class OverloadedError(EngineError):
    pass


class UnservedError(EngineError):
    """The swarm cannot run the request, or this worker holds other weights."""


class DrainingError(EngineError):
    pass


class StepFailedError(EngineError):
    """Another worker may do better."""
