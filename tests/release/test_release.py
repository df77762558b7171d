"""`make test-release`: what was written against the last release works today, and gives the same results."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.cluster import multiaddr
from tests.support.families import FAMILIES, family_model


def run(script, *words, env=None, given=None):
    command = [sys.executable, Path(__file__).with_name(script), *words]
    environment = os.environ | (env or {})
    return subprocess.run(
        command, env=environment, input=given, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_every_public_name_takes_the_arguments_that_it_took(released):
    names = json.loads(run("surface.py", "list", env=released))
    assert "petalgate_worker.model.blocks:Blocks.run" in names
    canaries = {"petalgate:no_such_name": None, "petalgate_worker.model.rows:Row": []}
    breaks = json.loads(run("surface.py", "check", given=json.dumps(names | canaries)))
    assert breaks.keys() == canaries.keys(), breaks


def test_float32_and_int8_logits_are_the_same_to_the_bit(released, zoo, tmp_path):
    folders = [family_model(zoo, name) for name in FAMILIES]
    run("logits.py", tmp_path / "before", *folders, env=released)
    run("logits.py", tmp_path / "now", *folders)
    before, now = (torch.load(tmp_path / name) for name in ("before", "now"))
    assert len(before) == 2 * len(FAMILIES)
    assert [case for case in before if not torch.equal(before[case], now[case])] == []


def test_processes_of_both_releases_serve_one_model_together(released, launch, tiny):
    first = launch.role("node", model=tiny, blocks="0:2", env=released)
    peer = multiaddr(first)
    launch.role("node", model=tiny, blocks="2:4", peer=peer)
    gateways = [launch.gateway(env=released), launch.gateway()]
    for gateway, env in zip(gateways, (None, released), strict=True):
        launch.role("worker", model=tiny, peer=peer, addr="127.0.0.1:0", gateway=gateway.url, env=env)
    texts = []
    for gateway in gateways:
        gateway.wait_until(lambda status: any(model["ready"] for model in status["models"]), "the model")
        texts.append(gateway.text(prompt="hi", max_tokens=16, temperature=0, ignore_eos=True))
    assert texts[0] == texts[1] != ""
