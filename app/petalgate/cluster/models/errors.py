"""Why the set of models cannot be changed as asked."""

from petalgate.pool.errors import GatewayError


class ModelConflictError(GatewayError):
    """The model's state, or the gateway's, does not allow it."""


class ModelChangeFailedError(GatewayError):
    """A load, a pull or a removal was begun, and failed."""
