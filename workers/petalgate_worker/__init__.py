"""Workers, which turn requests into tokens, and nodes, which hold the blocks of a model."""

import petalgate_common._compat  # noqa: F401
