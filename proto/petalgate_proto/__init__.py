"""The wire formats of the gateway, workers and nodes, and their stubs."""

import petalgate_common._compat  # noqa: F401
