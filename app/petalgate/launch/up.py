"""`petalgate up`: a gateway, workers and a private swarm on this machine."""

import asyncio
import contextlib
import http.client
import json
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_log_path

from petalgate.launch.child import Child, say
from petalgate.launch.roles import role_command, role_environment
from petalgate.listener import listen
from petalgate_proto.launching import Plan, Share, UpSettings
from petalgate_proto.process import SUPERVISED_VARIABLE, Shutdown, StartupError
from petalgate_proto.settings import GatewaySettings, NodeSettings, Settings, WorkerSettings
from petalgate_proto.tasks import race
from petalgate_proto.values import join_address

_S = TypeVar("_S", bound=Settings)

# On top of a role's own grace period, before it is killed.
_EXIT_SECONDS = 5


def up(settings: UpSettings) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Held through the download, so that a busy port shows first and a free one stays free.
    with listen(settings.host, settings.port) as reserved:
        settings = settings.model_copy(update={"port": reserved.getsockname()[1]})
        logdir = settings.logdir or user_log_path("petalgate") / str(settings.port)
        try:
            logdir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot make the log folder: {error}; change --logdir") from error
        plan = _prepare(settings)
    # A socket's path has about 100 bytes, which a long TMPDIR would use up.
    short = len(tempfile.gettempdir()) < 60
    with tempfile.TemporaryDirectory(prefix="petalgate-", dir=None if short else "/tmp") as scratch:
        say(f"logs are in {logdir}")
        asyncio.run(_supervise(settings, _children(settings, plan, Path(scratch), logdir)))


def _prepare(settings: UpSettings) -> Plan:
    """In a process of its own, so that the supervisor never holds torch."""
    say(f"getting {settings.model}")
    with subprocess.Popen(
        role_command("prepare"),
        env={**role_environment(settings), SUPERVISED_VARIABLE: "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout
        try:
            output = process.stdout.read()
            process.wait()
        finally:
            process.kill()
    if process.returncode < 0:
        raise StartupError(
            f"the download was killed by {signal.Signals(-process.returncode).name}; try again"
        )
    if process.returncode:
        # It has said why.
        raise SystemExit(process.returncode)
    return Plan.model_validate_json(output.splitlines()[-1])


def _children(settings: UpSettings, plan: Plan, scratch: Path, logdir: Path) -> list[Child]:
    def derive(kind: type[_S], share: Share | None = None, **own: object) -> _S:
        values = {**dict(settings), "revision": plan.revision, **dict(share or {}), **own}
        return kind.model_validate({key: value for key, value in values.items() if key in kind.model_fields})

    peer_dir = scratch / "peers" if plan.nodes else None
    addresses = [f"unix:{scratch}/worker-{index}.sock" for index in range(len(plan.workers))]
    # Nodes that share one device gain nothing from a split batch.
    steps = settings.steps_in_flight or max(
        min(len({share.device for share in plan.nodes}), settings.nodes, 16), 1
    )
    children = [Child("gateway", "gateway", derive(GatewaySettings, worker=addresses), logdir)]
    for index, (share, address) in enumerate(zip(plan.workers, addresses, strict=True)):
        worker = derive(
            WorkerSettings,
            share,
            addr=address,
            peer_dir=peer_dir,
            local=not plan.nodes,
            steps_in_flight=steps,
        )
        children.append(Child(f"worker-{index}", "worker", worker, logdir, twinned=settings.workers > 1))
    for index, share in enumerate(plan.nodes):
        node = derive(NodeSettings, share, peer_dir=peer_dir, data_dir=scratch / f"node-{index}")
        children.append(Child(f"node-{index}", "node", node, logdir, twinned=settings.replicas > 1))
    return children


async def _supervise(settings: UpSettings, children: list[Child]) -> None:
    shutdown = Shutdown()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, shutdown.asked.set)
    ready = asyncio.Event()
    tasks = {child: asyncio.create_task(child.supervise(ready.is_set)) for child in children}
    try:
        await race(
            shutdown.asked.wait(),
            asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED),
            _watch(settings, children, ready),
        )
        if shutdown.asked.is_set():
            say("stopping; a second Ctrl-C cuts running streams short")
        if ready.is_set():
            # The gateway first, so that its streams can finish on the others.
            await _stop(
                {child: task for child, task in tasks.items() if child.role == "gateway"},
                shutdown,
                settings.grace,
            )
            await _stop(tasks, shutdown, 0)
    finally:
        for child in children:
            child.kill()
        endings = await asyncio.gather(*tasks.values(), return_exceptions=True)
    for ending in endings:
        if isinstance(ending, BaseException):
            raise ending


async def _stop(tasks: dict[Child, asyncio.Task[None]], shutdown: Shutdown, grace_seconds: float) -> None:
    for child in tasks:
        child.stop()
    await shutdown.drain(
        lambda: not all(task.done() for task in tasks.values()), grace_seconds + _EXIT_SECONDS
    )


async def _watch(settings: UpSettings, children: list[Child], ready: asyncio.Event) -> None:
    """Notes which children serve, and prints the welcome once all do."""
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    while True:
        if status := await asyncio.to_thread(_get_status, host, settings.port):
            workers = [worker for worker in status["workers"] if worker["state"] == "ready"]
            pids = {member["pid"] for member in workers + status["nodes"]} - {None}
            for child in children:
                if not child.serving_since and (child.role == "gateway" or child.pid in pids):
                    child.serving_since = time.monotonic()
            if not ready.is_set() and all(child.serving_since for child in children):
                ready.set()
                print(_welcome(settings.model, f"http://{join_address(host, settings.port)}"), flush=True)
        await asyncio.sleep(1 if all(child.serving_since for child in children) else 0.1)


def _get_status(host: str, port: int) -> Any:
    with (
        contextlib.suppress(OSError, ValueError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection(host, port, timeout=2)) as connection,
    ):
        connection.request("GET", "/admin/status")
        response = connection.getresponse()
        return json.load(response) if response.status == 200 else None


def _welcome(model: str, url: str) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}], "stream": True})
    target = shlex.quote(f"{url}/v1/chat/completions")
    return (
        f"\nPetalgate is ready at {url}/v1 (API docs: {url}/docs). Try:\n\n"
        f"  curl -N {target} -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
    )
