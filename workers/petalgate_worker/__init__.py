"""Workers, which turn requests into tokens, and nodes, which hold the blocks of a model."""

from petalgate_proto import _old_names

_old_names.install()
