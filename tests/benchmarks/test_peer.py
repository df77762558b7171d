import pytest

from benchmarks.llama import require_instructions

CPUINFO = "processor : 0\nflags : fpu sse3 fma f16c avx2 avx512f\n"


def info(*names):
    return (
        f"0.00 I system_info: n_threads = 2 | CPU : {''.join(f'{name} = 1 | ' for name in names)}\nAVX512 = 1"
    )


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (info("SSE3"), "without AVX2, FMA, F16C, AVX512,"),
        (info("AVX2", "FMA", "F16C", "AVX512_VNNI"), "without AVX512,"),
        ("loading the model", "no system_info line"),
    ],
)
def test_a_llama_cpp_that_lacks_the_processors_instructions_is_refused(log, cause):
    require_instructions(info("SSE3", "AVX2", "FMA", "F16C", "AVX512"), CPUINFO)
    with pytest.raises(RuntimeError, match=cause):
        require_instructions(log, CPUINFO)
