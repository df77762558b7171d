"""Why the gateway refuses or ends a request. `server/http/errors.py` gives each its HTTP status."""


class GatewayError(Exception):
    # Sent as Retry-After, for the errors where a retry can help.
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


class WrongModelKindError(GatewayError):
    pass


class OverloadedError(GatewayError):
    pass


class UnavailableError(GatewayError):
    pass


class GenerationFailedError(GatewayError):
    pass


class GenerationCancelledError(GatewayError):
    pass
