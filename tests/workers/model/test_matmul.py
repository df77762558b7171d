"""Each format's kernel equals the torch reference, with every instruction set that this processor has."""

import dataclasses
import logging

import pytest
import torch

from petalgate_worker.model import block_formats as formats
from petalgate_worker.model.block_formats import PackedWeight, ggml_format, random_blocks
from petalgate_worker.model.kernels import loader, matmul
from petalgate_worker.model.kernels.matmul import Matmul
from petalgate_worker.model.layers.packed import PackedLinear

FAST = [
    *map(ggml_format, ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]),
    *map(ggml_format, ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]),
    *map(ggml_format, ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]),
    *(formats.integer_groups(bits, size) for bits in (4, 8) for size in (32, 96, 128, 768)),
    *(make(size) for make in (formats.fp8_groups, formats.nf4_groups) for size in (32, 128, 768)),
]
ALL = [*FAST, *(each for each in formats.ggml_formats().values() if each not in FAST)]


def label(block_format):
    return f"{block_format.name}-{block_format.block_size}"


def random_weight(block_format, rows, columns=768, **orders):
    generator = torch.Generator().manual_seed(rows)
    blocks = random_blocks(block_format, rows * columns // block_format.block_size, generator)
    return PackedWeight(block_format, blocks.view(rows, -1), **orders)


def activations(tokens, columns=768):
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("block_format", FAST, ids=label)
def test_every_instruction_set_equals_the_reference(block_format):
    weight, x = random_weight(block_format, 21), activations(6)
    results = {}
    for library in loader.runnable("matmul"):
        fast, plain = matmul.random_case(block_format, loader.load(library))
        assert (fast - plain).abs().max() < 1e-5 * plain.abs().max(), library
        results[library.instructions.name] = Matmul(loader.load(library), [weight])(x)
    assert results
    # Only the baseline lacks a fused multiply-add.
    results.pop("baseline", None)
    assert all(torch.equal(result, next(iter(results.values()))) for result in results.values())


@pytest.mark.parametrize("block_format", ALL, ids=label)
def test_a_token_gets_the_same_bits_in_any_batch_and_only_rounding_error(block_format):
    weight, x = random_weight(block_format, 37), activations(150)
    product = PackedLinear([weight])
    whole, dense = product(x), weight.dequantize().double()
    assert ((whole - x.double() @ dense.T).abs() < 0.05 * dense.norm(dim=1)).all()
    for start, end in [(0, 1), (1, 4), (3, 20), (149, 150)]:
        assert torch.equal(product(x[start:end]), whole[start:end])
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert torch.equal(product(x), whole)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("last", ["Q8_0", "TQ2_0"])
def test_mixed_matrices_with_orders_and_a_bias_equal_their_parts(last):
    torch.manual_seed(0)
    weights = [
        random_weight(ggml_format("Q4_K"), 40, row_order=torch.randperm(40).int()),
        random_weight(ggml_format("Q6_K"), 3),
        random_weight(formats.integer_groups(4, 128), 32, column_order=torch.randperm(768).int()),
        random_weight(ggml_format("F16"), 17),
        random_weight(ggml_format(last), 16),
    ]
    dense, x = torch.cat([weight.dequantize() for weight in weights]).double(), activations(200)
    bias = torch.randn(len(dense)) * dense.norm(dim=1).float()
    result = PackedLinear(weights, bias)(x)
    assert ((result - x.double() @ dense.T - bias).abs() < 0.05 * dense.norm(dim=1)).all()
    assert torch.equal(result, torch.cat([PackedLinear([weight])(x) for weight in weights], 1) + bias)


@pytest.mark.parametrize("name", ["Q4_K", "Q4_0", "F16"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_token_and_no_other(name, bad):
    x = activations(3)
    x[1, 300], x[2] = bad, 0
    result = PackedLinear([random_weight(ggml_format(name), 16)])(x)
    assert result[0].isfinite().all() and not result[1].isfinite().any() and not result[2].any()


def test_a_kernel_that_differs_from_the_reference_is_left_out_with_a_log_line(caplog):
    honest = formats.integer_groups(4, 160)
    doubled = dataclasses.replace(honest, decode=lambda blocks: 2 * honest.decode(blocks))
    weight, x = random_weight(doubled, 16, 320), activations(2, 320)
    with caplog.at_level(logging.WARNING):
        result = PackedLinear([weight])(x)
    matmul._library_for.cache_clear()
    assert "kernel for INT4 is left out: it differs from the plain form by" in caplog.text
    scales = weight.dequantize().abs().amax(1)
    torch.testing.assert_close(result / scales, x @ weight.dequantize().T / scales, atol=1e-3, rtol=0)
