"""The `bench` commands, run as a user would, on a real gateway in front of the synthetic worker."""

import json
import shlex
import signal
import subprocess
import sys

import httpx
import pytest

from petalgate.bench.transport.synthetic_worker import worker_command
from petalgate.bench.transport.token_schedule import TokenSchedule
from tests.support.cluster import flags
from tests.support.processes import PETALGATE, free_port, is_gone, wait_for


@pytest.fixture
def bench(launch):
    return lambda name, **options: launch.run([PETALGATE, "bench", name, *flags(options)])


def test_a_sweep_starts_its_server_and_leaves_json_a_plot_and_events(launch, bench):
    worker = launch.run(worker_command("127.0.0.1:0", TokenSchedule())).wait_for_log(r"listening on (\S+)\n")[
        1
    ]
    port, board_port, folder = free_port(), free_port(), launch.folder
    (folder / "old.json").write_text(json.dumps({"label": "earlier", "model": "m", "load": {}, "levels": []}))
    run = bench(
        "serve",
        url=f"http://127.0.0.1:{port}",
        server_command=shlex.join([PETALGATE, "gateway", "--port", str(port), "--worker", worker]),
        concurrency="1,3",
        rate=1000,
        endpoint="chat",
        max_tokens=5,
        output="new.json",
        plot="plots/both.svg",
        compare="old.json",
        logdir="events",
        tensorboard_port=board_port,
    )
    run.wait_for_log("the run is over")
    assert "server    | " in run.log
    levels = json.loads((folder / "new.json").read_text())["levels"]
    assert [(each["concurrency"], each["tokens"], each["errors"]) for each in levels] == [
        (1, 20, 0),
        (3, 60, 0),
    ]
    assert all(label in (folder / "plots/both.svg").read_text() for label in ("earlier", "synthetic"))
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False)

    def shown():
        tags = httpx.get(f"http://127.0.0.1:{board_port}/data/plugin/scalars/tags", trust_env=False).text
        return all(
            tag in tags for tag in ("server/cpu_percent", "server/memory_mib", "results/first_token_ms_p99")
        )

    wait_for(shown, "TensorBoard to show the run")
    family = run.family()
    run.signal(signal.SIGINT)
    assert run.wait() == 0
    assert all(map(is_gone, family))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_server_ends_however_the_benchmark_does(bench, number):
    run = bench("serve", url=f"http://127.0.0.1:{free_port()}", server_command="sleep 600 & echo begun; wait")
    run.wait_for_log(r"\| begun")
    family = run.family()
    run.signal(number)
    run.wait()
    wait_for(lambda: all(map(is_gone, family)), "the server's processes to end")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "gave no reply: Cannot connect"),
        ({"server_command": "echo no weights; exit 3"}, "server exited with status 3: no weights"),
        ({"server_command": "sleep 600", "startup_timeout": 0.1}, "not ready within --startup-timeout"),
        ({"tensorboard_port": 6006}, "--tensorboard-port needs --logdir"),
        ({"concurrency": "1,0"}, "--concurrency: "),
    ],
)
def test_a_failure_is_one_line(bench, options, message):
    run = bench("serve", url=f"http://127.0.0.1:{free_port()}", **options)
    assert run.wait() == 1
    assert message in run.log.splitlines()[-1]
    assert "Traceback" not in run.log


@pytest.mark.parametrize(("io_mode", "socket_type"), [("async", "uds"), ("sync", "local_tcp")])
def test_transport_measures_both_paths(launch, bench, io_mode, socket_type):
    load = {
        "tokens_per_request": 20,
        "batch_size": 3,
        "num_replicas": 2,
        "num_trials": 2,
        "trial_runtime": 0.01,
    }
    run = bench("transport", io_mode=io_mode, socket_type=socket_type, output="out.json", **load)
    assert run.wait() == 0
    assert run.log.count("±") == 4
    result = json.loads((launch.folder / "out.json").read_text())
    assert [len(result[path]["tokens_per_second"]["trials"]) for path in ("grpc", "gateway")] == [2, 2]


def test_without_the_extra_only_running_fails():
    script = "import sys; sys.modules.update(aiohttp=None, rich=None, psutil=None); import petalgate.cli as c; c.main()"

    def run(*words):
        command = [sys.executable, "-c", script, "bench", "transport", *words]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)

    assert "--socket-type" in run("--help").stdout
    assert run().stderr == "error: this command needs aiohttp: pip install '.[bench]'\n"
