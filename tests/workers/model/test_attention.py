"""The CPU kernel equals the torch back end, and a narrow KV cache stays close to float32."""

import itertools

import pytest
import torch

from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.attention.cpu_backend import random_case
from petalgate_worker.model.device import Placement
from petalgate_worker.model.kernels import loader
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.recurrent import cpu_backend as recurrent
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("head_dim", [8, 24, 64, 80, 256, 576])
def test_every_instruction_set_equals_torch(dtype, head_dim):
    results = {}
    for library in loader.runnable("attention"):
        fast, plain = random_case(
            KVCacheSpec(2, head_dim, dtype, latent=head_dim in (80, 576)), loader.load(library)
        )
        assert (fast - plain).norm() < (1e-5 if dtype == torch.float32 else 2e-4) * plain.norm(), library
        results[library.instructions.name] = fast
    assert results
    results.pop("baseline", None)
    assert all(torch.equal(result, next(iter(results.values()))) for result in results.values())


@pytest.mark.parametrize(
    ("kv_dtype", "size", "error"), [("float16", 2, 1e-2), ("bfloat16", 2, 0.1), ("int8", 1.25, 0.1)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "torch"])
def test_a_narrow_cache_is_smaller_and_gives_nearly_the_same_states(zoo, dtype, kv_dtype, size, error):
    architecture = Architecture(SafetensorsSource(str(zoo.get("window-90", "mistral", sliding_window=90))))
    exact, narrow = (
        ModelRunner(architecture, range(2), Placement(torch.device("cpu"), dtype, kv_dtype=name), 5 * 2**20)
        for name in ("float32", kv_dtype)
    )
    assert narrow.layout.window_page_bytes == exact.layout.window_page_bytes * size / 4
    hidden = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))

    def states(runner, sequence, cuts):
        inputs = [
            StepInput(0, [Row(sequence, a, b - a, b - a, reserve=b)], hidden[a:b])
            for a, b in itertools.pairwise(cuts)
        ]
        return torch.cat([runner.run([step], range(2))[0].hidden for step in inputs])

    expected, whole = states(exact, 1, [0, 200]), states(narrow, 1, [0, 200])
    assert 0 < (whole - expected).norm() < error * expected.norm()
    in_pieces = states(narrow, 2, [0, 1, 3, 70, 71, 150, 200])
    torch.testing.assert_close(in_pieces, whole, atol=0 if dtype == torch.float32 else 1e-4, rtol=0)


def test_every_instruction_set_gives_the_recurrences_of_torch():
    results = {}
    for library in loader.runnable("recurrent"):
        results[library.instructions.name], plain = recurrent.random_case(loader.load(library))
        torch.testing.assert_close(results[library.instructions.name], plain)
    assert results.pop("baseline", None) is not None or results
    assert all(torch.equal(result, next(iter(results.values()))) for result in results.values())
