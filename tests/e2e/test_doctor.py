import json
import os
import subprocess

import pytest

from tests.support.models import reference
from tests.support.nvidia import P40, RTX_3090, RTX_5090, with_cards
from tests.support.processes import PETALGATE, ROOT


def doctor(*words, env=None):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    command, env = [PETALGATE, "doctor", *words], os.environ | hidden | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_a_cpu_serves_and_shows_its_kernels():
    ran = doctor("--device", "cpu", "--json")
    report = json.loads(ran.stdout)
    (cpu,) = report["devices"]
    assert (ran.returncode, report["problem"], cpu["device"], cpu["problem"]) == (0, None, "cpu", None)
    assert {"attention", "Q4_K", "recurrent"} <= {name.split()[0] for name in cpu["kernels"]}
    assert not any(cpu["kernels"].values())


def test_a_card_that_torch_cannot_use_gets_the_build_to_install(tmp_path):
    ran = doctor("--device", "cuda", env=with_cards(tmp_path, P40, RTX_3090, RTX_5090, driver="570.133.07"))
    assert ran.returncode == 1
    assert "error: --device cuda is missing" in ran.stderr
    header, p40, ampere, blackwell = ran.stdout.split("\n\n")
    assert "NVIDIA driver 570.133.07" in header
    assert "Tesla P40, compute capability 6.1\n  cannot serve" in p40
    assert all("--torch-backend=cu126 torch==" in each for each in (p40, ampere))
    assert "driver 580" in blackwell


@pytest.mark.parametrize(("cards", "build"), [([RTX_3090, P40], "cu126"), ([RTX_3090, RTX_5090], "auto")])
def test_the_install_asks_for_a_build_that_suits_the_oldest_card(cards, build, tmp_path):
    (tmp_path / "bin").mkdir()
    # A Python that only notes what it is asked.
    (python := tmp_path / "bin/python").write_text(f'#!/bin/sh\necho "$@" >>"{tmp_path}/calls"\n')
    python.chmod(0o755)
    script = ["sh", ROOT / "scripts/install_torch.sh", tmp_path]
    subprocess.run(script, env=os.environ | with_cards(tmp_path, *cards), check=True)
    assert f"--torch-backend={build} torch==" in (tmp_path / "calls").read_text().splitlines()[-1]


def test_status_shows_each_nodes_kernels(tiny_swarm):
    nodes = tiny_swarm.wait_until(lambda status: status["nodes"], "the nodes")
    assert all(any(name.startswith("attention") for name in node["kernels"]) for node in nodes)
    command = [PETALGATE, "status", "--url", tiny_swarm.url]
    table = subprocess.check_output(command, text=True).partition("Kernels")[2]
    assert table.count("float32") == 3
    assert table.count("attention") == 2


def test_a_wrong_kernel_name_gets_a_hint():
    command = [PETALGATE, "node", "--without-kernel", "norm,graph"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.returncode == 1
    assert "did you mean 'graphs'?" in ran.stderr


def test_a_swarm_on_the_gpus_path_serves_without_its_kernels(launch, tiny):
    """As on a Pascal card."""
    names = "attention,norm,gate,matmul"
    environment = {"TRITON_INTERPRET": "1", "XDG_CACHE_HOME": str(launch.folder)}
    swarm = launch.up(model=tiny, workers=1, nodes=2, without_kernel=names, kv_memory="8M", env=environment)
    prompt = list(range(10, 50))
    text = swarm.text(prompt=prompt, max_tokens=12, temperature=0, ignore_eos=True)
    assert text == reference(tiny).text(reference(tiny).greedy(prompt, 12))
    assert "attention is left out, and its plain form serves: --without-kernel names it" in swarm.process.log
    left_out = [node["kernels_left_out"] for node in swarm.status()["nodes"]]
    assert left_out == [["attention", "gate", "graphs", "norm"]] * 2
