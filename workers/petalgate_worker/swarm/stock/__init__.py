"""Petals' own inference protocol: a worker's use of stock servers, and a node's service to stock clients."""
