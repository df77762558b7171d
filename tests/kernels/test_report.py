import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from petalgate_common.process import SETTINGS_VARIABLE

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


def report(folder, arguments, **variables):
    command = ["make", "gpu-report", f"REPORT_PYTHON={sys.executable}", f"ARGS=--out {folder} {arguments}"]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=False)
    return ran.returncode, (folder / "report.md").read_text()


def test_the_report_needs_only_the_packages_that_it_names(tmp_path):
    if "venv-kernels" in sys.prefix:
        assert not any(
            map(importlib.util.find_spec, ("hivemind", "grpc", "fastapi", "petalgate", "cryptography"))
        )
    code, text = report(tmp_path, "--device cpu")
    logs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert code == 0, "\n".join(logs.values())
    assert len(re.findall(r"(?m)^- \w+: passed", text)) == 7
    assert "not measured" not in text
    assert "left out" not in text + logs["doctor.txt"]
    assert re.search(r"matmul Q4_K +passed", logs["doctor.txt"])
    assert logs["profile.txt"].count("Self CPU time total") == 2


def test_the_report_goes_on_past_a_failure(tmp_path):
    code, text = report(
        tmp_path, "--device cpu --only tests --only limits", PYTEST_ADDOPTS="--no-such-option"
    )
    assert code
    assert "- tests: FAILED" in text
    assert "- limits: passed" in text


def test_doctor_goes_on_past_a_kernel_that_loses_the_device(tmp_path):
    # Each new process meets the fault again, unless it leaves the kernel out.
    (tmp_path / "sitecustomize.py").write_text(
        """
import torch
from petalgate_worker.model.kernels import gpu_elementwise
from petalgate_worker.provision import doctor

def lose_device(*_):
    torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lose_device
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

gpu_elementwise.gate_cases = lose_device
doctor.try_device = lambda placement: gpu_elementwise.can_gate(torch.ones(1, 8, device=placement.device), gelu=False)
"""
    )
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), SETTINGS_VARIABLE: "{}"}
    command = [sys.executable, "-m", "petalgate_worker", "doctor"]
    output = subprocess.check_output(
        command, env=os.environ | variables | {"XDG_CACHE_HOME": str(tmp_path)}, text=True
    )
    assert re.search(r"can serve\n +gate +left out: its check caused a fatal CUDA error", output)
