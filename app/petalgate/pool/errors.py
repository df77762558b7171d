"""Why the gateway refuses or ends a request. `api/errors.py` gives each its HTTP status."""


class GatewayError(Exception):
    # Where waiting helps: for how long.
    retry_seconds = 1

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InvalidRequestError(GatewayError):
    pass


class TooLongError(GatewayError):
    pass


class UnknownModelError(GatewayError):
    pass


class OverloadedError(GatewayError):
    pass


class UnavailableError(GatewayError):
    pass


class GenerationFailedError(GatewayError):
    pass


class GenerationCancelledError(GatewayError):
    pass
