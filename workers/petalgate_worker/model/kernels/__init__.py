"""The CPU kernels: their C source, how it is built and loaded, and the check at start."""
