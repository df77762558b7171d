"""Holds a process to its share of a card's memory."""

import sys

import torch

# For CUDA graphs, cuBLAS's workspaces and the allocator's rounding, none of which a trial step shows.
SLACK_BYTES = 256 * 2**20
# For a tile of dequantised weights, or a slice of the keys, values and scores of torch's attention.
GPU_TILE_BYTES = 2**26

_caps: dict[torch.device, int] = {}


def cap_memory(device: torch.device, limit_bytes: int) -> None:
    """At the limit, torch frees the blocks that it has cached, and raises if that is not enough."""
    if device.type == "cuda":
        _caps[device] = limit_bytes
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(limit_bytes / total, 1.0), device)


def room_for_cache(device: torch.device) -> int:
    """Call this right after a trial step, while torch still holds the blocks that the step needed."""
    if device.type != "cuda":
        return sys.maxsize
    below_cap = _caps.get(device, sys.maxsize) - torch.cuda.memory_reserved(device)
    return max(min(torch.cuda.mem_get_info(device)[0], below_cap) - SLACK_BYTES, 0)
