"""The GPU kernels. These modules import Triton, so they are imported only where a kernel is checked or called."""
