from dataclasses import replace

import pytest
import torch

from petalgate_worker.model.block_formats import PackedWeight, ggml_formats, random_blocks
from petalgate_worker.model.kernels.checks import TOLERANCES, largest_error
from petalgate_worker.model.kernels.gpu_matmul import FORMATS, GpuGroupedMatmul
from petalgate_worker.model.layers import packed, quantized
from petalgate_worker.model.layers.experts import grouped_linear, stack
from petalgate_worker.model.layers.packed import PackedLinear
from petalgate_worker.model.layers.quantized import pack_matrix
from tests.kernels.shapes import BLOCK_FORMATS


def matrix(name, rows, columns, seed=0, *, orders=""):
    block, generator = BLOCK_FORMATS[name], torch.Generator().manual_seed(seed)
    columns = -(-columns // block.block_size) * block.block_size
    blocks = random_blocks(block, rows * columns // block.block_size, generator, peaks=(2**-6, 4))
    shuffled = [torch.randperm(size, generator=generator).int() for size in (rows, columns)]
    used = [order if kind in orders else None for kind, order in zip("rc", shuffled, strict=True)]
    return PackedWeight(block, blocks.view(rows, -1), *used)


def inputs(tokens, weight, device, dtype):
    return torch.randn(tokens, weight.shape[1], generator=torch.Generator().manual_seed(1)).to(device, dtype)


def assert_close(found, expected, dtype):
    assert found.shape == expected.shape
    assert largest_error([(found.cpu(), expected)]) <= TOLERANCES[dtype]


def test_only_the_formats_without_a_cpu_kernel_lack_one_here():
    assert BLOCK_FORMATS.keys() == FORMATS
    lacking = {each.name for each in ggml_formats().values()} - FORMATS
    assert lacking == {"TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "NVFP4"}


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_each_format_multiplies_as_its_reference_dequantises(name, device, dtype, kernels):
    # Neither the rows nor the columns fill whole tiles, where the format allows that.
    weight = matrix(name, 37, 275)
    product = PackedLinear([weight.to(device)])
    for tokens in (1, 5, 17, 130):
        x = inputs(tokens, weight, device, dtype)
        assert_close(product.forward(x[None])[0], x.float().cpu() @ weight.dequantize().T, dtype)
    assert not kernels.left_out
    assert kernels.in_use == [f"matmul {name}"] or weight.data.shape[1] == weight.shape[1] * dtype.itemsize


def test_joined_matrices_keep_their_orders_and_their_bias(device, dtype, kernels, monkeypatch):
    monkeypatch.setattr(packed, "GPU_TILE_BYTES", 16 * 256 * 4)
    kinds = ("Q4_K", "r"), ("Q4_K", ""), ("Q4_K", "r"), ("INT4", "c"), ("INT4", "rc")
    weights = [matrix(name, 20 + seed, 256, seed, orders=orders) for seed, (name, orders) in enumerate(kinds)]
    biases = [torch.randn(len(each.data)) for each in weights]
    parts = [PackedLinear([w.to(device)], b.to(device, dtype)) for w, b in zip(weights, biases, strict=True)]
    product = PackedLinear.join(parts)
    assert [len(each.data) for each in product.weights] == [63, 23, 24]
    for tokens in (3, 129):
        x = inputs(tokens, weights[0], device, dtype)
        expected = x.float().cpu() @ torch.cat([each.dequantize() for each in weights]).T + torch.cat(biases)
        assert_close(product.forward(x), expected, dtype)
    assert kernels.in_use == ["matmul INT4", "matmul Q4_K"]


@pytest.mark.parametrize(("name", "orders"), [("F16", ""), ("MXFP4", ""), ("Q6_K", "r"), ("INT4", "c")])
def test_each_choice_gets_its_experts_product(name, orders, device, dtype):
    stacks = [[matrix(name, rows, 160, rows + i, orders=orders) for i in range(5)] for rows in (33, 7)]
    biases = torch.randn(5, 40)
    on_device = [stack((each.to(device) for each in experts), 5) for experts in stacks]
    product = grouped_linear(on_device, biases.to(device, dtype), dtype)
    assert isinstance(product, GpuGroupedMatmul)
    dense = torch.stack([torch.cat([each.dequantize() for each in own]) for own in zip(*stacks, strict=True)])
    # Few choices are not sorted. Of many, expert 4 gets more than a tile, and experts 0 and 2 none.
    for chosen in (torch.tensor([[4, 0, 2]]), torch.tensor([[4, 1], [3, 4]]).repeat(33, 1)):
        x = inputs(len(chosen), stacks[0][0], device, dtype)
        expected = torch.einsum("tc,tkrc->tkr", x.float().cpu(), dense[chosen]) + biases[chosen]
        assert_close(product(x, chosen.to(device)), expected.flatten(0, 1), dtype)


def test_experts_of_two_formats_take_the_plain_form(device):
    experts = [matrix(name, 8, 256).to(device) for name in ("Q4_K", "Q6_K")]
    product, x = grouped_linear([stack(experts, 2)], None), inputs(1, experts[0], device, torch.float32)
    expected = torch.cat([x @ each.dequantize().T for each in reversed(experts)]).cpu()
    assert_close(product(x, torch.tensor([[1, 0]], device=device)), expected, torch.float32)


@pytest.mark.parametrize(
    ("quantize", "columns", "bits", "error"),
    [("int8", 96, 8.4, 0.01), ("nf4", 128, 4.5, 0.1), ("nf4", 96, 5, 0.1), ("nf4", 72, 8.5, 0.01)],
)
def test_quantize_packs_a_matrix_once(quantize, columns, bits, error, device, monkeypatch):
    monkeypatch.setattr(quantized, "_PACKED_AT_ONCE", 4 * columns)
    dense = torch.randn(9, columns, generator=torch.Generator().manual_seed(0))
    weight = pack_matrix(quantize, dense.to(device))
    assert 8 * weight.data.numel() <= bits * dense.numel()
    unpacked = replace(weight, data=weight.data.cpu()).dequantize()
    assert (unpacked - dense).norm() < error * dense.norm()
    x = inputs(2, weight, device, torch.float32)
    assert_close(PackedLinear([weight]).forward(x), x.cpu() @ unpacked.T, torch.float32)
