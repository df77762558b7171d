import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.processes import ROOT, is_gone, wait_for


def test_up_downloads_once_serves_and_leaves_nothing_after_ctrl_c(launch, hub, tiny):
    launch.cold = True
    swarm = launch.up(model="zoo/tiny", workers=1, nodes=2, env=hub.env)
    assert hub.downloads.count("model.safetensors") == 1
    curl = swarm.process.wait_for_log(r"  (curl .*)\n")[1]
    assert "data: [DONE]" in subprocess.check_output(f"{curl} --silent", shell=True, text=True)

    family, status = swarm.process.family(), swarm.status()
    assert [node["blocks"] for node in status["nodes"]] == [[0, 2], [2, 4]]
    assert {entry["pid"] for entry in status["workers"] + status["nodes"]} < {
        process.pid for process in family
    }
    assert sum(process.name() == "p2pd" for process in family) == 3
    hosts = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
    logs = {path.stem: path.read_text() for path in (launch.folder / "logs").iterdir()}
    assert logs.keys() == {"gateway", "worker-0", "node-0", "node-1"}
    line = next(line for line in logs["node-1"].splitlines() if "serving blocks 2:4" in line)
    assert f"node-1    | {line}" in swarm.process.log

    stream = swarm.stream(prompt="hi", max_tokens=200, ignore_eos=True)
    # As a terminal does it: to the whole foreground group.
    os.killpg(swarm.process.pid, signal.SIGINT)
    assert (stream.read().finishes, stream.done) == ({0: "length"}, True)
    assert swarm.process.wait() == 0
    assert all(map(is_gone, family))
    assert "Traceback" not in swarm.process.log


def test_up_gives_up_on_a_child_that_keeps_crashing(launch, tiny):
    """Also `--nodes 0`."""
    swarm = launch.up(model=tiny, workers=1, nodes=0)
    assert swarm.complete(prompt="hi", max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2

    def kill_workers():
        supervisor, *children = swarm.process.family()
        for child in children:
            with contextlib.suppress(psutil.Error):
                if "worker" in child.cmdline():
                    child.kill()
        return is_gone(supervisor)

    wait_for(kill_workers, "up to give up")
    assert swarm.process.wait() == 1
    assert (
        "error: gave up on worker-0, which ended 5 times in a row: was killed by SIGKILL" in swarm.process.log
    )


@pytest.mark.parametrize("stage", ["getting", "listening"])
def test_sigterm_during_the_start_stops_everything(launch, tiny, stage):
    process = launch.role("up", model=tiny, port=0, workers=1, nodes=1, logdir=launch.folder)
    process.wait_for_log(stage)
    family = wait_for(lambda: process.family()[1:], "a child")
    process.signal(signal.SIGTERM)
    process.wait()
    wait_for(lambda: all(map(is_gone, family)), "the children to end", timeout=10)
    assert "Traceback" not in process.log


def test_sigkill_leaves_no_process_and_no_runtime_dir(launch, tiny):
    """Also the welcome where there is a key, and logs as JSON."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = {"model": tiny, "workers": 1, "nodes": 0, "api_key": "k", "log_format": "json"}
        process = launch.up(**options, env={"XDG_RUNTIME_DIR": folder}).process
        curl = process.wait_for_log(r"console: http\S+/, .*\n\n  (curl .*)\n")[1]
        assert "data: [DONE]" in subprocess.check_output(f"KEY=k; {curl} --silent", shell=True, text=True)
        lines = process.log.partition("\n\n")[0].splitlines()
        assert {json.loads(line)["process"] for line in lines} == {"up", "gateway", "worker-0"}

        (socket_path,), family = Path(folder).glob("*/*/worker-0.sock"), process.family()
        os.killpg(process.pid, signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, family)), "the children to end", timeout=20)
        assert not socket_path.parent.exists()


def refusal(launch, role="up", **options):
    defaults = {"port": 0, "logdir": launch.folder} if role == "up" else {}
    process = launch.role(role, **{**defaults, **options})
    assert process.wait() == 1
    (line,) = [line for line in process.log.splitlines() if not line.startswith("up  ")]
    assert line.startswith("error: ")
    return line


def test_a_busy_port(launch, tiny):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert f"port {port} is in use" in refusal(launch, model=tiny, port=port)
        assert "change --addr" in refusal(launch, "worker", model=tiny, local=True, addr=f"127.0.0.1:{port}")


@pytest.mark.parametrize(
    ("model", "advice"), [("zoo/absent", "check the name"), ("zoo/gated", "accept its terms")]
)
def test_a_model_that_cannot_be_had(launch, hub, model, advice):
    assert advice in refusal(launch, model=model, env=hub.env)


def test_an_unsupported_architecture_is_refused_before_its_weights_are_downloaded(launch, hub, zoo):
    (zoo.folder / "bert").mkdir(exist_ok=True)
    (zoo.folder / "bert/config.json").write_text('{"model_type": "bert"}')
    assert "its attention is not causal" in refusal(launch, model="zoo/bert", env=hub.env)
    assert hub.downloads == ["config.json"]


def test_too_little_memory(launch, hub, tiny):
    assert "too little memory on cpu" in refusal(
        launch, model="zoo/tiny", device="cpu", max_memory="10K", env=hub.env
    )
    assert "model.safetensors" not in hub.downloads


def test_a_missing_worker_extra(launch, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    assert 'pip install ".[worker]"' in refusal(launch, model=tiny, env={"PYTHONPATH": str(tmp_path)})


def test_a_node_downloads_only_the_shards_of_its_blocks(launch, hub, zoo):
    folder = zoo.get("sharded", shard_size="100KB")
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shards.items() if name.startswith("model.layers.1.")}
    launch.role("node", model="zoo/sharded", blocks="1:2", env=hub.env).wait_for_log("serving blocks 1:2")
    assert {name for name in hub.downloads if name.endswith(".safetensors")} == needed != set(shards.values())
    assert "tokenizer.json" not in hub.downloads


def test_the_fixtures_processes_end_when_the_tests_are_killed(launch):
    code = (
        "import time; from tests.support.cluster import Launcher; "
        "Launcher('.').gateway(); print('started', flush=True); time.sleep(600)"
    )
    tests = launch.run([sys.executable, "-c", code], {"PYTHONPATH": str(ROOT)})
    tests.wait_for_log("started")
    family = tests.family()
    assert any("petalgate.server.main" in process.cmdline() for process in family)
    tests.signal(signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, family)), "the gateway to end", timeout=20)
