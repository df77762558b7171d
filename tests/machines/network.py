"""Machines as network namespaces on one switch. The test's own thread moves to the switch, so the host is untouched."""

import contextlib
import ctypes
import os
import selectors
import signal
import socket
import socketserver
import subprocess
import threading
import time
from pathlib import Path

import psutil

from tests.support.cluster import Gateway, Launcher, flags
from tests.support.processes import PETALGATE, is_gone, wait_for

SWITCH = "10.77.0.254"
_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


def _ip(line, prefix=()):
    subprocess.run([*prefix, "ip", *line.split()], check=True)


class Machine(Launcher):
    """It has its own address, current folder, data folder and hub cache, and no way to the internet."""

    def __init__(self, folder, number, env):
        super().__init__(folder)
        self.folder.mkdir()
        self.address, self._cable = f"10.77.0.{number}", f"cable{number}"
        self._env = {**env, "HF_HOME": str(self.folder / "hf"), "HF_HUB_OFFLINE": "1"}
        holder = self.run(["unshare", "--net", "sh", "-c", "echo apart; exec sleep 3600"])
        holder.wait_for_log("apart")
        self._enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        _ip(f"link add name {self._cable} type veth peer name eth0 netns {holder.pid}")
        _ip(f"link set {self._cable} master switch up")
        for line in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            _ip(line, self._enter)

    def petalgate(self, command, *arguments, env=None, **options):
        options = {"device": "cpu", "threads": 1, "logdir": self.folder / "logs", **options}
        words = [*self._enter, PETALGATE, command, *arguments, *flags(options)]
        return self.run(words, {**self._env, **(env or {})}, command)

    def client(self, process, key=None):
        gateway = Gateway(
            process.wait_for_log(r"listening on (http://\S+)")[1].replace("0.0.0.0", self.address),
            process,
            key,
        )
        self.callback(gateway.http.close)
        return gateway

    def listening_ports(self):
        lines = subprocess.check_output([*self._enter, "ss", "-Hltn"], text=True).splitlines()
        return {int(line.split()[3].rpartition(":")[2]) for line in lines}

    def shards(self):
        """The names of the weight files that it has."""
        return {path.name for path in self.folder.glob("data/machines/*/model/*.safetensors")}

    @contextlib.contextmanager
    def unplugged(self):
        """Packets vanish, and neither end is told."""
        _ip(f"link set {self._cable} nomaster")
        try:
            yield
        finally:
            _ip(f"link set {self._cable} master switch")

    @contextlib.contextmanager
    def firewalled(self, ports):
        """Whatever comes in on these ports, FIRST-LAST, goes unanswered."""
        _ip(f"rule add ipproto tcp sport {ports} blackhole", self._enter)
        try:
            yield
        finally:
            _ip(f"rule delete ipproto tcp sport {ports} blackhole", self._enter)


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = Path(folder)
        self._machines = 0
        host = self.enter_context(open("/proc/thread-self/ns/net"))  # noqa: SIM115, PTH123
        assert not _libc.unshare(_CLONE_NEWNET), f"these tests need root: {os.strerror(ctypes.get_errno())}"
        self.callback(_libc.setns, host.fileno(), _CLONE_NEWNET)
        for line in ("link set lo up", "link add name switch address 02:77:00:00:00:fe type bridge"):
            _ip(line)
        _ip(f"address add {SWITCH}/24 dev switch")
        _ip("link set switch up")
        # Every machine's proxy variables name this, and it never answers.
        self._proxy = self.enter_context(socket.create_server((SWITCH, 3128)))
        self._proxy.setblocking(False)

    def machine(self):
        self._machines += 1
        names = ["http_proxy", "https_proxy", "all_proxy", "grpc_proxy"]
        env = dict.fromkeys([*names, *map(str.upper, names)], f"http://{SWITCH}:3128")
        folder = self._folder / f"machine-{self._machines}"
        return self.enter_context(Machine(folder, self._machines, {**env, "no_proxy": "", "NO_PROXY": ""}))

    def proxy_was_called(self):
        with contextlib.suppress(BlockingIOError):
            self._proxy.accept()[0].close()
            return True
        return False

    def forward(self, ports, machine, delay_seconds=0):
        """As a NAT would, from the switch's own address. Gives the bytes carried so far, by port."""
        carried = dict.fromkeys(ports, 0)

        class Forwarder(socketserver.BaseRequestHandler):
            def handle(self):
                port = self.server.server_address[1]
                time.sleep(delay_seconds)
                with (
                    contextlib.suppress(OSError),
                    socket.create_connection((machine.address, port), 5) as inner,
                    selectors.DefaultSelector() as ends,
                ):
                    for end, other in ((inner, self.request), (self.request, inner)):
                        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        ends.register(end, selectors.EVENT_READ, other)
                    while data := (end := ends.select()[0][0]).fileobj.recv(2**16):
                        end.data.sendall(data)
                        carried[port] += len(data)

        for port in ports:
            server = self.enter_context(socketserver.ThreadingTCPServer((SWITCH, port), Forwarder))
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            self.callback(server.shutdown)
        return carried


def cut_power(*processes):
    """Every process of theirs stops before any is killed, so that none can tidy up."""
    family = [each for process in processes for each in process.family()]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for each in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                # The one that removes the scratch folder stands in for a reboot, which empties /tmp.
                if each.name() != "sh":
                    each.send_signal(number)
    wait_for(lambda: all(map(is_gone, family)), "every process to end")
    for process in processes:
        process.close()
