import pytest
import torch

from petalgate_worker.model.attention.device_metadata import DeviceMetadata, describe_step
from petalgate_worker.model.forward_context import Scan
from petalgate_worker.model.gpu.transfer import upload
from petalgate_worker.model.kernels.checks import TOLERANCES, largest_error
from petalgate_worker.model.kernels.gpu_elementwise import gate_cases, norm_cases
from petalgate_worker.model.kv_cache.allocation import StateSlots
from petalgate_worker.model.recurrent.torch_backend import RecurrentBackend
from petalgate_worker.model.recurrent.triton_backend import (
    TritonRecurrentBackend,
    convolution_cases,
    scan_cases,
)
from petalgate_worker.model.rows import Row
from tests.kernels.shapes import scan_types


@pytest.mark.parametrize("size", [5, 128, 2880])
def test_norms_and_gates_equal_torchs(size, device, dtype):
    cases = [*norm_cases(device, dtype, dtype, size), *norm_cases(device, dtype, torch.float32, size)]
    cases += [*gate_cases(device, dtype, 2 * size, False), *gate_cases(device, dtype, 2 * size, True)]
    assert largest_error(cases) <= TOLERANCES[dtype]


@pytest.mark.parametrize(("width", "bias", "silu"), [(4, True, True), (3, False, False), (9, False, True)])
def test_a_convolution_and_its_snapshots_equal_torchs(width, bias, silu, device, dtype):
    like = (dtype, (70,)), (dtype, (70, width)), (dtype, (70,)) if bias else None
    assert largest_error(convolution_cases(device, like, silu)) <= TOLERANCES[dtype]


SCANS = {
    "delta-rule": ({"key_dim": 16, "value_dim": 40}, True),
    "a-decay-for-each-key": ({"key_dim": 12, "value_dim": 8, "decay_dim": 12}, True),
    "mamba2": ({"key_dim": 24, "value_dim": 16, "delta_rule": False}, False),
}


@pytest.mark.parametrize("kind", SCANS)
def test_a_scan_and_its_snapshots_equal_torchs(kind, device, dtype):
    shape, normalize = SCANS[kind]
    assert (
        largest_error(scan_cases(device, scan_types(dtype, **shape), normalize)) <= TOLERANCES[torch.float32]
    )


@pytest.mark.parametrize("kind", ["delta-rule", "mamba2"])
def test_fla_takes_a_long_row_in_parts_between_its_snapshots(kind, device):
    shape, normalize = SCANS[kind]
    like = scan_types(torch.float16, **shape | {"key_dim": 32, "value_dim": 32})
    assert largest_error(scan_cases(device, like, normalize, chunked=True)) <= TOLERANCES[torch.float16]


def test_a_padded_step_changes_only_its_own_states(device):
    rows, slots = [Row(0, 7, 3, 3), Row(1, 2, 1, 1)], [StateSlots(3, {8: 1, 9: 4}), StateSlots(2, {})]
    arrays = DeviceMetadata._make(upload(describe_step(rows, [[0], [1]], (), slots, padded=8), device))
    x, weight = torch.rand(8, 2, 8, device=device), torch.rand(16, 4, device=device)
    initial = torch.rand(6, 48 + 128, device=device)

    def run(backend, x):
        states = initial.clone()
        mixed = backend.convolve(states[:, :48], x.flatten(1), weight, None, silu=True)
        scanned = backend.scan(states[:, 48:], Scan(x, x, x, x[..., :1], x[..., 0], normalize=True))
        return mixed[:4], scanned[:4], states

    found = run(TritonRecurrentBackend((), (), arrays.state_rows, arrays.saved_states), x)
    assert largest_error(zip(found, run(RecurrentBackend(rows, slots), x[:4]), strict=True)) < 1e-5
    assert torch.equal(found[2][[0, 5]], initial[[0, 5]])
