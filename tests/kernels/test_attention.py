import itertools

import pytest
import torch

from petalgate_worker.model.attention import torch_backend
from petalgate_worker.model.attention.backend import AttentionMetadata, Scores
from petalgate_worker.model.attention.device_metadata import DeviceMetadata, describe_step
from petalgate_worker.model.attention.torch_backend import TorchBackend
from petalgate_worker.model.attention.triton_backend import TritonBackend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.gpu.cards import no_emulation
from petalgate_worker.model.gpu.transfer import upload
from petalgate_worker.model.kernels.checks import TOLERANCES, largest_error
from petalgate_worker.model.kv_cache.allocation import WindowPages
from petalgate_worker.model.kv_cache.spec import PAGE_TOKENS, KVCacheSpec
from petalgate_worker.model.rows import Row

# Three sequences' lengths after each step. Rows begin and end before, on and after the edges of pages and tiles.
LENGTHS = [(0, 0, 0), (129, 15, 1), (130, 16, 18), (133, 17, 32), (134, 48, 33)]
CASES = {
    "grouped": {"heads": 6, "kv_heads": 2, "dim": 16},
    "odd-width": {"heads": 1, "kv_heads": 1, "dim": 40},
    "window": {"window": 20},
    "window-of-a-page": {"window": 16, "sinks": True},
    "chunks": {"window": 24, "chunked": True},
    "softcap-and-sinks": {"softcap": 1.5, "sinks": True},
    "latent": {"heads": 18, "kv_heads": 1, "dim": 48, "latent": True, "rotate": False},
    "sliced": {"heads": 2, "kv_heads": 1, "dim": 288, "latent": True, "rotate": False},
    "int8": {"kv_dtype": torch.int8},
    "float16": {"kv_dtype": torch.float16},
    "float32": {"kv_dtype": torch.float32},
}


def steps(device, dtype, make, heads=2, kv_heads=1, dim=32, *, kv_dtype=None, rotate=True, **options):
    """Each step's result, and that of SDPA on the CPU. Slots that no token has been written to hold NaN."""
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    sinks = torch.randn(heads, generator=generator) if options.pop("sinks", False) else None
    scores = Scores(0.3, options.pop("softcap", None), sinks)
    spec = KVCacheSpec(kv_heads, dim, kv_dtype or dtype, **options)
    pages = [each.tolist() for each in torch.randperm(15, generator=generator).split([9, 3, 3])]
    unwritten = -1 if spec.dtype == torch.int8 else torch.nan
    plain_cache = torch.full((15 * PAGE_TOKENS, *spec.token_shape), unwritten, dtype=spec.dtype)
    cache = plain_cache.to(device, copy=True)
    for before, after in itertools.pairwise(LENGTHS):
        rows = [Row(i, a, b - a, 1) for i, (a, b) in enumerate(zip(before, after, strict=True))]
        tokens, width = sum(after) - sum(before), (heads + spec.token_shape[0] * kv_heads) * dim
        projected = (torch.randn(1, tokens, width, generator=generator) * (32 / dim) ** 0.25).to(dtype)
        angles = torch.randn(1, tokens, dim // 2, generator=generator).repeat(1, 1, 2)
        tables = (angles.cos().to(dtype), angles.sin().to(dtype)) if rotate else None
        with no_emulation():
            twin = TorchBackend(AttentionMetadata(rows, pages), spec, Placement(cpu, torch.float32))
            expected = twin.attend(plain_cache, projected.float().clone(), tables, scores)
        # A window layer's table leaves out the pages that have slid out of it.
        firsts = [max(row.start + 1 - (spec.window or 2**20), 0) // PAGE_TOKENS for row in rows]
        windows = [WindowPages(first, own[first:]) for first, own in zip(firsts, pages, strict=True)]
        moved = scores._replace(sinks=None if sinks is None else sinks.to(device))
        tables = tables and tuple(each.to(device) for each in tables)
        yield make(rows, windows, spec).attend(cache, projected.to(device), tables, moved).cpu(), expected


def tolerance(dtype, case):
    return max(TOLERANCES[dtype], TOLERANCES.get(CASES[case].get("kv_dtype", dtype), 3e-2))


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_attends_as_sdpa_does(case, device, dtype):
    splits = iter((32, 1, 32, 2))

    def make(rows, windows, spec):
        pages = [[0] * 9] * 3 if spec.window else [each.pages for each in windows]
        arrays = describe_step(rows, pages, windows if spec.window else ())
        return TritonBackend(DeviceMetadata._make(upload(arrays, device)), spec, next(splits))

    assert largest_error(steps(device, dtype, make, **CASES[case])) <= tolerance(dtype, case)


@pytest.mark.parametrize("case", CASES)
def test_a_card_without_the_kernel_attends_in_bounded_slices(case, device, dtype, monkeypatch):
    monkeypatch.setattr(torch_backend, "GPU_TILE_BYTES", 1)
    gather, gathered = torch_backend._gather, []

    def make(rows, windows, spec):
        metadata = AttentionMetadata(rows, [each.pages for each in windows], [each.first for each in windows])
        return TorchBackend(metadata, spec, Placement(device, dtype))

    def counting(slots, by_head, cache):
        if torch_backend.on_gpu(cache.device):
            gathered.append(len(slots) // len(by_head))
        return gather(slots, by_head, cache)

    monkeypatch.setattr(torch_backend, "_gather", counting)
    assert largest_error(steps(device, dtype, make, **CASES[case])) <= tolerance(dtype, case)
    assert max(gathered) == PAGE_TOKENS


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
def test_padding_writes_nothing_and_a_nan_stays_in_its_row(kv_dtype, device, dtype):
    spec, rows = KVCacheSpec(1, 16, kv_dtype or dtype), [Row(0, 0, 1, 1), Row(1, 0, 2, 1)]
    metadata = DeviceMetadata._make(upload(describe_step(rows, [[1], [2]], padded=8), device))
    cache = torch.zeros(3 * PAGE_TOKENS, *spec.token_shape, dtype=spec.dtype, device=device)
    projected = torch.randn(1, 8, 4 * 16).to(device, dtype)
    projected[0, 0, 35] = projected[0, 3:] = torch.nan
    result = TritonBackend(metadata, spec).attend(cache, projected, None, Scores(0.25))[0]
    assert cache.flatten(1).any(1).nonzero().flatten().tolist() == [16, 32, 33]
    assert result.isfinite().all(1).tolist() == [False] + [True] * 7
