import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.converter.models import CASES, save
from tests.support.processes import ROOT


class Converted(NamedTuple):
    folder: Path
    file: Path


@pytest.fixture(scope="session")
def llama_cpp():
    folder = ROOT / ".venv-converter"
    assert folder.is_dir(), "run make test-converter, which unpacks llama.cpp's converter"
    return folder


@pytest.fixture(scope="session")
def converted(llama_cpp, tmp_path_factory):
    """For each case, its folder and the file that llama.cpp's converter wrote."""
    base, found, jobs = tmp_path_factory.mktemp("converted"), {}, []
    for name, case in CASES.items():
        folder, file = found[name] = Converted(base / name, base / f"{name}.gguf")
        published = base / f"{name}-published"
        save(case, folder, published)
        jobs.append(
            (case.pre_tokenizer, [str(published), "--outtype=f32", f"--outfile={file}", *case.options])
        )
    command = [sys.executable, "-P", Path(__file__).with_name("convert.py"), llama_cpp, json.dumps(jobs)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-4000:]
    return found
