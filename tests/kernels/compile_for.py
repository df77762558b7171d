"""`python -m tests.kernels.compile_for 80 ...` compiles the product's own launches for a card, and runs none."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from petalgate_worker.model.attention import triton_backend as attention
from petalgate_worker.model.block_formats import PackedWeight
from petalgate_worker.model.gpu import cards
from petalgate_worker.model.kernels import gpu_elementwise, gpu_matmul
from petalgate_worker.model.kv_cache.spec import KVCacheSpec
from petalgate_worker.model.recurrent import triton_backend as recurrent
from tests.kernels.shapes import BLOCK_FORMATS, SHARED_MEMORY_KIB, scan_types

CPU = torch.device("cpu")


class NoDriver:
    def __init__(self, target):
        self.get_current_target = lambda: GPUTarget("cuda", target, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def attention_launches(dtype):
    """The heads of Llama 3, gpt-oss, Gemma 2, DeepSeek-V3, and Gemma 4 in the type that it gets on an old card."""
    calls = (
        (KVCacheSpec(8, 128, dtype), 32, dtype, dtype),
        (KVCacheSpec(8, 64, torch.int8), 64, dtype, None, dtype),
        (KVCacheSpec(4, 256, dtype), 8, dtype, None, None, True),
        (KVCacheSpec(1, 576, dtype, latent=True), 16, dtype),
        (KVCacheSpec(1, 512, torch.float32), 4, torch.float32),
    )
    for call in calls:
        next(attention.random_cases(attention.AttentionCall(*call), CPU))


def matmul_launches(dtype):
    """Every format in the product for one token, and Q4_K in every kernel. They differ only in `load_tile`."""

    def weight(name, *orders):
        block = BLOCK_FORMATS[name]
        return PackedWeight(block, torch.zeros(16, block.row_bytes(3072), dtype=torch.uint8), *orders)

    for name in BLOCK_FORMATS:
        gpu_matmul.GpuMatrix([weight(name)]).multiply(
            torch.zeros(1, 3072, dtype=dtype), gpu_matmul.Tiling(1, 32, 256, 4)
        )
    for experts in (1, 256):
        list(gpu_matmul.random_cases(weight("Q4_K"), experts, dtype))
    ordered = gpu_matmul.GpuMatrix([weight("INT4", torch.arange(16), torch.arange(3072))])
    ordered.multiply(torch.zeros(64, 3072), ordered._tilings[-1][0])


def small_launches(dtype):
    list(gpu_elementwise.norm_cases(CPU, dtype, torch.float32, 7168))
    for gelu in (False, True):
        list(gpu_elementwise.gate_cases(CPU, dtype, 28672, gelu))
    list(recurrent.convolution_cases(CPU, ((dtype, (8192,)), (dtype, (8192, 4)), (dtype, (8192,))), True))
    for delta_rule in (False, True):
        like = scan_types(dtype, key_dim=128, value_dim=128, delta_rule=delta_rule)
        list(recurrent.scan_cases(CPU, like, delta_rule))


def main(target, group):
    triton.runtime.driver.set_active(NoDriver(target))
    cards._INTERPRETER = cards.Card("", divmod(target, 10), 100, SHARED_MEMORY_KIB[target] * 1024)
    run, compiled = JITFunction.run, {}

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **kwargs | {"warmup": True})
        compiled[kernel.hash] = kernel.name, kernel.metadata.shared, len(kernel.asm["cubin"])

    JITFunction.run = compile_only
    globals()[f"{group}_launches"](torch.bfloat16 if target >= 80 else torch.float16)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
