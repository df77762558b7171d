"""The machines of a cluster: who is in it, who holds which blocks, and serving model files."""
