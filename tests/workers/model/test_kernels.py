"""The C kernels and the 16-bit weights give what torch's own float32 operators give."""

import itertools

import pytest
import torch
from torch import nn

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention import cpu_backend
from petalgate_worker.model.device import Placement
from petalgate_worker.model.kernels import build, elementwise, loader
from petalgate_worker.model.layers import dense, quantized
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput


def forget_kernels():
    for cached in (loader.load, elementwise._kernels, cpu_backend._library):
        cached.cache_clear()


@pytest.fixture
def lose_compiler(monkeypatch, tmp_path):
    """And every library that was built before."""

    def lose():
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setattr(build, "PREBUILT", tmp_path)
        forget_kernels()
        assert elementwise.elementwise_kernels(torch.ones(1)) is None

    assert elementwise.elementwise_kernels(torch.ones(1)) is not None
    yield lose
    forget_kernels()


@pytest.mark.parametrize("head_dim", [24, 64, 128])
def test_blocks_give_the_same_states_without_a_compiler(zoo, lose_compiler, head_dim):
    folder = zoo.get(f"heads-{head_dim}", "mistral", head_dim=head_dim, sliding_window=21)
    steps = [
        [Row(1, 0, 70, 70), Row(2, 0, 3, 3)],
        [Row(1, 70, 1, 1), Row(2, 3, 30, 30), Row(3, 41, 1, 1, parent=1), Row(4, 0, 300, 300)],
        [Row(1, 60, 5, 5), Row(4, 300, 1, 1), Row(3, 42, 1, 1)],
    ]

    def states():
        torch.manual_seed(0)
        placement = Placement(torch.device("cpu"), torch.float32)
        runner = ModelRunner(Architecture(SafetensorsSource(str(folder))), range(2), placement, 2**24)
        inputs = [StepInput(0, rows, torch.randn(sum(row.length for row in rows), 64)) for rows in steps]
        return torch.cat([runner.run([step], range(2))[0].hidden for step in inputs])

    built = states()
    lose_compiler()
    torch.testing.assert_close(built, states(), atol=5e-4, rtol=1e-4)


def test_the_gate_is_silu_over_the_whole_range():
    gate = torch.tensor([*torch.linspace(-100, 100, 4001), 1e30, torch.inf, torch.nan])
    both, result = torch.cat((gate, torch.ones_like(gate))), torch.empty_like(gate)
    elementwise.elementwise_kernels(gate).silu_gate(both.data_ptr(), result.data_ptr(), 1, len(gate))
    torch.testing.assert_close(result, nn.functional.silu(gate), atol=1e-30, rtol=1e-6, equal_nan=True)


def test_int8_is_the_same_without_a_compiler_and_keeps_a_nan(lose_compiler):
    torch.manual_seed(0)
    plain, x = nn.Linear(192, 32).requires_grad_(False), torch.randn(1, 5, 192)
    x[0, 0, 7] = torch.nan
    built = quantized.int8_linear(plain)(x)
    lose_compiler()
    assert built[0, 0].isnan().all()
    torch.testing.assert_close(built, quantized.int8_linear(plain)(x), atol=5e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("stored", "scale"),
    [(torch.bfloat16, 1), (torch.float32, 1), (torch.bfloat16, 1e8), (torch.bfloat16, 1e-6)],
)
def test_weights_are_held_in_16_bits_only_where_that_loses_nothing(stored, scale):
    torch.manual_seed(0)
    plain, x = nn.Linear(256, 64, bias=False).requires_grad_(False), torch.randn(3, 256)
    plain.weight.copy_((scale * plain.weight).to(stored))
    exact = x.double() @ plain.weight.double().T
    packed = dense.fastest_linear(plain)
    assert isinstance(packed, dense._Fp16WeightLinear) == (
        dense.has_fbgemm() and (stored, scale) == (torch.bfloat16, 1)
    )
    assert (packed(x) - exact).norm() < 1e-6 * exact.norm()


@pytest.mark.parametrize("window", [None, 90])
def test_int8_states_are_the_same_to_the_bit_however_a_sequence_is_cut_and_batched(zoo, window):
    folder = zoo.get(f"window-{window}", "mistral", sliding_window=window)
    placement = Placement(torch.device("cpu"), torch.float32, quantize="int8")
    runner = ModelRunner(Architecture(SafetensorsSource(str(folder))), range(4), placement, 2**24)
    hidden = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    whole = runner.run([StepInput(0, [Row(1, 0, 200, 200)], hidden)], range(4))[0].hidden
    for start, end in itertools.pairwise([0, 1, 3, 70, 71, 76, 85, 150, 151, 167, 200]):
        own, other = (
            StepInput(owner, [Row(2, start, end - start, end - start)], owner * hidden[start:end])
            for owner in (1, 2)
        )
        assert torch.equal(runner.run([other, own], range(4))[1].hidden, whole[start:end])
