import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from petalgate_worker.model.kernels import triton_src
from tests.kernels.shapes import SHARED_MEMORY_KIB

KERNELS = {
    "attention": {"rotate_and_store", "attend", "combine"},
    "matmul": {"matmul", "dequantize"},
    "small": {"rms_norm", "gate", "convolve", "scan"},
}


def test_no_kernel_is_missing_from_the_list():
    source = "".join(path.read_text() for path in Path(triton_src.__file__).parent.glob("*.py"))
    launched = {each.split("(")[0] for each in source.split("\ndef ") if re.search(r"\) -> None:", each)}
    assert launched == set().union(*KERNELS.values())


@pytest.mark.slow
@pytest.mark.parametrize("group", KERNELS)
@pytest.mark.parametrize("target", SHARED_MEMORY_KIB, ids="sm_{}".format)
def test_each_kernel_compiles_within_the_cards_shared_memory(target, group):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(target), group]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    assert {name for name, _, machine_code in compiled if machine_code} == KERNELS[group]
    assert [(name, shared) for name, shared, _ in compiled if shared > SHARED_MEMORY_KIB[target] * 1024] == []
