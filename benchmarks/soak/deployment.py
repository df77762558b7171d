"""What a soak runs on: PostgreSQL, an `up` with two workers and three spans of two nodes, and a second gateway."""

import asyncio
import contextlib
import itertools
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from benchmarks import load
from benchmarks.report import RESULTS
from benchmarks.soak.journal import Outage
from benchmarks.soak.usage import Account
from petalgate.storage.keys import KeyLimits, KeyStore, KeyUsage
from tests.support import rpc
from tests.support.cluster import Launcher
from tests.support.gguf import write_gguf
from tests.support.postgres import Postgres, query
from tests.support.processes import Process, free_port, is_gone

WORKERS, NODES = 2, 6
# For a process to come back, on a machine that is busy with the load.
RECOVERY_SECONDS = 180


def quantized_model() -> Path:
    """Written once, with the gguf package."""
    path = RESULTS / f"{Path(load.STANDARD_MODEL).name}-Q4_0.gguf"
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        write_gguf(
            load.STANDARD_MODEL,
            path.with_suffix(".part"),
            lambda name: "Q8_0" if name == "token_embd.weight" else "Q4_0",
            lambda metadata, _: metadata.update({"tokenizer.ggml.pre": "smollm"}),
        ).rename(path)
    return path


@dataclass(eq=False)
class GatewayPort:
    """One of the two addresses that clients call, through all the runs of its gateway."""

    name: str
    url: str
    # The key of the present run's plain requests.
    account: Account
    # From a kill until it serves again.
    kills: list[Outage] = field(default_factory=list)
    freezes: list[Outage] = field(default_factory=list)


class Deployment:
    """Gateway A is `up`'s. Gateway B stands alone, with a data folder of its own, and is restarted from here."""

    def __init__(self, launcher: Launcher, postgres: Postgres, gateway_runs: int) -> None:
        self.postgres, self._launcher = postgres, launcher
        self.database_outages: list[Outage] = []
        self._database = postgres.new_database()
        self._keys = KeyStore(launcher.folder, self._database)
        # Made beforehand, since the database may be away when a gateway is killed.
        names = ["admin", "background", "leaving", *(f"plain-{run}" for run in range(gateway_runs))]
        self.accounts = [asyncio.run(self._new_account(name, index)) for index, name in enumerate(names)]
        self._admin, self.background, self.leaving, *plain = self.accounts
        self.unused_accounts = iter(plain)
        self._env = {"PETALGATE_DATABASE": self._database}
        # A small prefix cache, so that it is as full at the first footprint as at the last.
        options = {"workers": WORKERS, "nodes": 3, "replicas": 2, "prefix_cache": 2048, "env": self._env}
        self._up = launcher.up(model=quantized_model(), **options)
        with (admin := self._up.using(self._admin.key)).http:
            admin.wait_whole(WORKERS, NODES)
            self._worker_addresses = [worker["address"] for worker in admin.status()["workers"]]
        self._port = free_port()
        self._second = self._start_second()
        urls = {"A": self._up.url, "B": f"http://127.0.0.1:{self._port}"}
        self.ports = [GatewayPort(name, url, next(self.unused_accounts)) for name, url in urls.items()]

    async def _new_account(self, name: str, index: int) -> Account:
        # Every other key has limits, which the gateways count in the database. No client reaches them.
        limits = KeyLimits(10**6, 10**9, 1000) if index % 2 else KeyLimits(None, None, None)
        return Account(name, await self._keys.create(name, name == "admin", limits))

    def _start_second(self) -> Process:
        options = {"data_dir": self._launcher.folder / "data-b", "secret_file": self._up.secret_file}
        return self._launcher.role(
            "gateway", port=self._port, worker=self._worker_addresses, env=self._env, **options
        )

    def gateway_process(self, port: GatewayPort) -> psutil.Process:
        if port.name == "B":
            return psutil.Process(self._second.pid)
        children = psutil.Process(self._up.process.pid).children()
        return next(child for child in children if "petalgate.server.main" in child.cmdline())

    async def bring_back(self, port: GatewayPort) -> None:
        """Returns once the port has answered /readyz."""
        async with asyncio.timeout(RECOVERY_SECONDS):
            while await self._get(port, "/readyz") is None:
                if port.name == "B" and is_gone(psutil.Process(self._second.pid)):
                    self._second.close()
                    self._second = self._start_second()
                await asyncio.sleep(0.25)

    async def status(self) -> dict:
        """From whichever gateway answers."""
        async with asyncio.timeout(RECOVERY_SECONDS):
            for port in itertools.cycle(self.ports):
                if status := await self._get(port, "/admin/status"):
                    return status
                await asyncio.sleep(0.25)
        raise AssertionError

    async def wait_whole(self, role: str) -> dict:
        """Nodes are whole when every worker that is ready has them all."""
        async with asyncio.timeout(RECOVERY_SECONDS):
            while True:
                status = await self.status()
                ready = sum(worker["state"] == "ready" for worker in status["workers"])
                nodes = sum(node["workers"] >= ready for node in status["nodes"])
                alive = all(each["pid"] and psutil.pid_exists(each["pid"]) for each in status[role])
                if alive and (ready == WORKERS if role == "workers" else nodes == NODES):
                    return status
                await asyncio.sleep(0.5)

    async def stored_usage(self) -> dict[str, KeyUsage]:
        return {
            k.name: KeyUsage(k.requests, k.prompt_tokens, k.completion_tokens) for k in await self._keys.all()
        }

    def stored_responses(self) -> set[str]:
        return {row[0] for row in query(self._database, "SELECT id FROM responses")}

    def replayed_tokens(self) -> int:
        """Those that the present workers computed on the hops of a lost span alone."""
        total = 0
        for address in self._worker_addresses:
            with rpc.connect(address, secret_file=self._up.secret_file) as stub:
                total += rpc.state(stub).counts.replayed_tokens
        return total

    def log_lines(self, pattern: str) -> list[str]:
        """Of every process so far. `up`'s own log has its children's."""
        texts = (path.read_text(errors="replace") for path in self._launcher.folder.glob("*.log"))
        return [line for text in texts for line in text.splitlines() if re.search(pattern, line)]

    def footprint(self, lasting: dict[str, int], status: dict) -> dict[str, int]:
        """The sum, and apart from it each process that lasts, in which a leak would build up."""
        everything = [*self._up.process.family(), self.gateway_process(self.ports[1])]
        sessions = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        figures = {
            "processes": len(everything),
            "zombies": sum(process.status() == psutil.STATUS_ZOMBIE for process in everything),
            "KV tokens in use": sum(node["kv_used_tokens"] for node in status["nodes"]),
            "database sessions": query(self._database, sessions)[0][0],
        }
        groups = {
            name: [psutil.Process(pid)] for name, pid in {**lasting, "up": self._up.process.pid}.items()
        }
        for name, group in {"all": everything, **groups}.items():
            figures[f"MiB, {name}"] = sum(process.memory_info().rss for process in group) // 2**20
            figures[f"descriptors, {name}"] = sum(process.num_fds() for process in group)
        return figures

    def database_was_away(self, start: float, after_seconds: float) -> bool:
        return any(o.overlaps(start, time.monotonic(), after_seconds) for o in self.database_outages)

    async def _get(self, port: GatewayPort, path: str) -> dict | None:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(3),
                load.open_session(self._admin.key) as session,
                session.get(port.url + path, raise_for_status=True) as response,
            ):
                return await response.json()
        return None
