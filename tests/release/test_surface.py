"""What was written against the last release works today, and gives the same results."""

import json
import re
import subprocess

import torch

from tests.support import release
from tests.support.families import RELEASED_FAMILIES, family_model
from tests.support.processes import ROOT


def test_every_module_name_attribute_and_argument_is_still_there(released, run_script):
    names = json.loads(run_script("surface.py", "list", env=released))
    assert "petalgate_worker.model.blocks:Blocks.run" in names
    assert names["petalgate.pool.pool:Pool.roster"] == "attribute"
    # Three that must be reported, so that the check is known to work.
    canaries = {
        "petalgate:no_such_name": None,
        "petalgate.pool.pool:Pool.no_such_attribute": "attribute",
        "petalgate_worker.model.rows:Row": [],
    }
    breaks = json.loads(run_script("surface.py", "check", given=json.dumps(names | canaries)))
    assert breaks.keys() == canaries.keys(), breaks


def test_every_flag_variable_route_and_protocol_field_is_still_there(released, run_script):
    before, now = (set(run_script("interfaces.py", env=env).splitlines()) for env in (released, None))
    assert before >= {
        "flag petalgate keys create --admin",
        "variable petalgate up PETALGATE_MAX_QUEUED",
        "route POST /cluster/claims",
        "parameter get /v1/responses/{response_id} starting_after",
        "field post /v1/chat/completions request.messages.tool_calls.function.name",
    }
    assert any(line.startswith('grpc petalgate.v1.Worker name: "Exchange"') for line in before)
    assert sorted(before - now) == []


def test_every_make_target_is_still_there():
    makefile = subprocess.check_output(["git", "show", f"{release.COMMIT}:Makefile"], cwd=ROOT, text=True)
    before, now = (
        {
            target
            for rule in re.findall(r"^([a-z][a-z -]*):(?!=)", text, re.MULTILINE)
            for target in rule.split()
        }
        for text in (makefile, (ROOT / "Makefile").read_text())
    )
    assert "test-faults" in before
    assert before - now == set()


def test_float32_and_int8_logits_are_the_same_to_the_bit(released, run_script, zoo, tmp_path):
    folders = [family_model(zoo, name) for name in RELEASED_FAMILIES]
    run_script("logits.py", tmp_path / "before", *folders, env=released)
    run_script("logits.py", tmp_path / "now", *folders)
    before, now = (torch.load(tmp_path / name) for name in ("before", "now"))
    assert len(before) == 2 * len(folders)
    # Unquantised experts now go through the grouped kernel, which sums in another order.
    regrouped = {(str(family_model(zoo, name)), "none") for name in ("mixtral", "qwen3_moe")}
    assert [case for case in before.keys() - regrouped if not torch.equal(before[case], now[case])] == []
    for case in regrouped:
        torch.testing.assert_close(now[case], before[case], atol=1e-4, rtol=0)
