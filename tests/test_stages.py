"""`.ci/run` must run each test file, and only once."""

import re
import subprocess
from collections import Counter

from tests.support.processes import ROOT

# It runs some of `make test`'s files again, on other versions of the libraries.
REPEATING = "test-lowest"
BUILDS_IMAGES = ROOT / "tests/compose/test_compose.py"


def files_under(*patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    return {
        file for path in paths for file in (ROOT / "tests").rglob("test_*.py") if file.is_relative_to(path)
    }


def files_of(target, default_paths):
    commands = subprocess.check_output(["make", "--dry-run", target, "ARGS="], cwd=ROOT, text=True)
    (command,) = re.findall(r"bin/pytest .*", commands)
    ignored = re.findall(r"--ignore (\S+)", command)
    return files_under(*re.findall(r"tests/\S+", command) or default_paths) - files_under(*ignored)


def test_each_test_file_is_in_one_stage(pytestconfig):
    targets = set(re.findall(r"(?m)^start make (test\S*)", (ROOT / ".ci/run").read_text())) - {REPEATING}
    runs = Counter(file for target in targets for file in files_of(target, pytestconfig.getini("testpaths")))
    assert runs == dict.fromkeys(files_under("tests") - {BUILDS_IMAGES}, 1)
