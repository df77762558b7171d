"""The kernels, in C for CPUs and in Triton for GPUs: their source, how they are called, and the check at start."""
