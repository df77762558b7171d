"""Compiles the C kernels for each instruction set. The wheel's build runs it too, so it imports nothing of ours."""

import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

# Where a wheel keeps its libraries.
PREBUILT = Path(__file__).with_name("prebuilt")
_SOURCES = Path(__file__).with_name("csrc")
_BUILD_SECONDS = 300
_FLAGS = ("-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-fPIC", "-shared")
_EXPLICIT = ("-O2", "-ffp-contract=off", "-fno-strict-aliasing")
_OWN_FLAGS = {"elementwise": ("-O3",), "attention": _EXPLICIT, "matmul": _EXPLICIT, "recurrent": _EXPLICIT}


class InstructionSet(NamedTuple):
    name: str
    # As /proc/cpuinfo names them.
    features: tuple[str, ...]
    flags: tuple[str, ...]
    # The source files that gain by it.
    sources: tuple[str, ...]


def _x86(name: str, features: tuple[str, ...], *sources: str) -> InstructionSet:
    return InstructionSet(name, features, tuple(f"-m{each.replace('_', '')}" for each in features), sources)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Best first. A sum in elementwise.c depends on the vectors' width, so it has no AVX-512 build.
_EXTENSIONS = {
    "x86_64": [
        _x86("avx512-vnni", (*_AVX512, "avx512_vnni"), "matmul"),
        _x86("avx512", _AVX512, "matmul", "attention", "recurrent"),
        _x86("avx2", _AVX2, *_OWN_FLAGS),
    ],
    "aarch64": [InstructionSet("neon-dotprod", ("asimddp",), ("-march=armv8.2-a+dotprod",), ("matmul",))],
}


class Library(NamedTuple):
    source: str
    instructions: InstructionSet

    @property
    def file_name(self) -> str:
        key = repr((self.instructions.flags, _FLAGS, _OWN_FLAGS, platform.machine(), _source_digest()))
        return f"{self.source}-{self.instructions.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"

    def build(self, folder: Path) -> Path:
        """Does nothing if the folder has it."""
        built = folder / self.file_name
        if not built.exists():
            folder.mkdir(parents=True, exist_ok=True)
            command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *_OWN_FLAGS[self.source]]
            # Processes that start together each build their own, and none loads half a file.
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                output = Path(scratch, built.name)
                subprocess.run(
                    [*command, *self.instructions.flags, _SOURCES / f"{self.source}.c", "-o", output, "-lm"],
                    check=True,
                    capture_output=True,
                    timeout=_BUILD_SECONDS,
                )
                output.replace(built)
        return built


def libraries() -> list[Library]:
    """All that a machine of this architecture might use, best first."""
    name = "neon" if platform.machine() == "aarch64" else "baseline"
    sets = [*_EXTENSIONS.get(platform.machine(), ()), InstructionSet(name, (), (), (*_OWN_FLAGS,))]
    return [Library(source, instructions) for instructions in sets for source in instructions.sources]


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]")))).hexdigest()
