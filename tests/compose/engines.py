"""What builds and runs the containers: Docker where there is an engine, else podman."""

import ast
import contextlib
import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from tests.support.processes import ROOT, Process, wait_for

TOOLS = ROOT / ".venv-compose"
_BASE = "localhost/python-base"
# What the published image's entry point does with the variables that the compose file sets.
_POSTGRES_START = """#!/bin/sh -e
PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
export PGDATA=/var/lib/postgresql/data
if [ ! -e $PGDATA/PG_VERSION ]; then
    initdb --username="$POSTGRES_USER" --pwfile="$POSTGRES_PASSWORD_FILE" --encoding=UTF8
    echo "host all all all scram-sha-256" >>$PGDATA/pg_hba.conf
    echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres
fi
exec postgres -c 'listen_addresses=*'
"""
_BUILD = ("build", "--isolation=chroot", "--network=host", "--pull-never", "--format=docker", "--layers")
_CLONE_NEWNET = 0x40000000


def tool(name):
    path = shutil.which(name, path=os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"]))
    assert path, f"{name} is missing; make test-compose installs it"
    return path


def run(*command, timeout=300, with_errors=False, **options):
    """What the command prints."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, timeout=timeout, check=False, **options)
    assert done.returncode == 0, f"{words} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout + done.stderr if with_errors else done.stdout


def docker_can(*words):
    return (
        bool(shutil.which("docker"))
        and subprocess.run(["docker", *words], capture_output=True, check=False).returncode == 0
    )


class Docker:
    command = ("docker",)
    environment = {}
    up_flags = ()

    def build(self, compose, services):
        compose("build", *services, timeout=3600)

    def running(self):
        return contextlib.nullcontext()


class Podman:
    """It pulls nothing, and keeps its images and its networks apart from the machine's own."""

    # It reports a network's name as its id, so compose would take every container for outdated.
    up_flags = ("--no-recreate",)

    def __init__(self, scratch):
        self._scratch = scratch
        self._socket = scratch / "podman.sock"
        # Only the images are kept from run to run; this names the last run's folders.
        shutil.rmtree(TOOLS / "images/libpod", ignore_errors=True)
        self.command = ("podman", "--url", f"unix://{self._socket}")
        (scratch / "storage.conf").write_text(
            f'[storage]\ndriver="overlay"\ngraphroot="{TOOLS}/images"\nrunroot="{scratch}/run"\n'
            # Else the folder stays mounted after a build.
            '[storage.options.overlay]\nskip_mount_home="true"\n'
        )
        (scratch / "containers.conf").write_text(
            '[containers]\ndefault_ulimits=["nofile=4096:4096", "nproc=4096:4096"]\nlog_driver="k8s-file"\n'
            f'[network]\nnetwork_backend="netavark"\nnetwork_config_dir="{scratch}/networks"\n'
            '[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="file"\n'
            f'tmp_dir="{scratch}/tmp"\nvolume_path="{scratch}/volumes"\n'
        )
        self.environment = {
            "CONTAINERS_CONF": str(scratch / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(scratch / "storage.conf"),
            "DOCKER_HOST": f"unix://{self._socket}",
        }

    def buildah(self, *words):
        return run("buildah", *words, env=os.environ | self.environment, timeout=3600)

    def build(self, compose, services):
        self.buildah("rm", "--all")
        if _BASE not in self.buildah("images"):
            self._make_base()
        config = compose.config("--profile", "*")
        built = {}
        for name in services:
            service = config["services"][name]
            image, recipe = service.get("image", f"{config['name']}-{name}"), service["build"]
            if repr(recipe) in built:
                self.buildah("tag", built[repr(recipe)], image)
                continue
            self.buildah(
                *_BUILD,
                *(f"--build-arg={k}={v}" for k, v in {**recipe.get("args", {}), "BASE": _BASE}.items()),
                *(f"--volume={source}:{target}:ro" for target, source in self._pip_mounts().items()),
                f"--file={Path(recipe['context'], recipe['dockerfile'])}",
                f"--target={recipe['target']}",
                f"--tag={image}",
                recipe["context"],
            )
            built[repr(recipe)] = image
        self._imitate_prometheus(config["services"]["prometheus"]["image"])
        self._imitate_postgres_and_nginx(
            *(config["services"][name]["image"] for name in ("postgres", "proxy"))
        )

    @contextlib.contextmanager
    def running(self):
        # Whatever podman starts or mounts ends with these namespaces.
        apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "catatonit", "--"]
        apart += ["sh", "-c", 'mount --mkdir -t tmpfs tmpfs /run/containers && exec "$@"', "sh"]
        serve = ["podman", "system", "service", "--time=0", f"unix://{self._socket}"]
        stopped = threading.Event()
        with _own_network(), contextlib.closing(Process([*apart, *serve], self._scratch, self.environment)):
            wait_for(self._socket.exists, "podman")
            checks = threading.Thread(target=self._check_health, args=[stopped])
            checks.start()
            try:
                yield
            finally:
                stopped.set()
                checks.join()

    def _check_health(self, stopped):
        """podman leaves this to systemd, which may not be there."""
        while not stopped.wait(2):
            listing = [*self.command, "ps", "--quiet", "--filter=health=starting"]
            for container in subprocess.run(listing, capture_output=True, check=False).stdout.split():
                subprocess.run(
                    [*self.command, "healthcheck", "run", container], capture_output=True, check=False
                )

    def _make_base(self):
        with tempfile.TemporaryDirectory() as root:
            include = "--include=python3,python3-venv,python-is-python3,ca-certificates"
            run(tool("debootstrap"), "--variant=minbase", include, "bookworm", root, timeout=900)
            for package in Path(root, "var/cache/apt/archives").glob("*.deb"):
                package.unlink()
            container = self.buildah("from", "scratch").strip()
            self.buildah("add", container, root, "/")
        self.buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self.buildah("commit", "--rm", "--format=docker", container, _BASE)

    def _imitate_prometheus(self, image):
        """A real Prometheus, with the user, the folders and the command of the published image."""
        container = self.buildah("from", _BASE).strip()
        (self._scratch / "empty").mkdir(exist_ok=True)
        self.buildah("copy", container, tool("prometheus"), "/usr/bin/prometheus")
        self.buildah("copy", "--chown=65534:65534", container, self._scratch / "empty", "/prometheus")
        flags = "--cmd=--config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus"
        start = ("--user=nobody", "--workingdir=/prometheus", '--entrypoint=["/usr/bin/prometheus"]', flags)
        self.buildah("config", *start, container)
        self.buildah("commit", "--rm", "--format=docker", "--omit-timestamp", container, image)

    def _imitate_postgres_and_nginx(self, *images):
        """Debian's builds of both, in one image with the published PostgreSQL's user, folder and stop signal."""
        folder = self._scratch / "servers"
        folder.mkdir(exist_ok=True)
        (folder / "start").write_text(_POSTGRES_START)
        (folder / "start").chmod(0o755)
        (folder / "Dockerfile").write_text(
            f"FROM {_BASE}\n"
            "RUN apt-get update -qq && apt-get install -qq --no-install-recommends postgresql nginx >/dev/null"
            " && install -d -o postgres -g postgres /var/lib/postgresql/data\n"
            'COPY start /start\nSTOPSIGNAL SIGINT\nENTRYPOINT ["/start"]\n'
        )
        self.buildah(*_BUILD, *(f"--tag={image}" for image in images), folder)

    def _pip_mounts(self):
        """This machine's pip settings and the files that they name: seen by the build, kept by no image."""
        lines = [
            line.partition("=") for line in run(sys.executable, "-m", "pip", "config", "list").splitlines()
        ]
        settings = {
            key.partition(".")[2]: " ".join(ast.literal_eval(value).split())
            for section in ("global.", "install.", ":env:.")
            for key, _, value in lines
            if key.startswith(section)
        }
        config = self._scratch / "pip.conf"
        config.write_text("[global]\n" + "".join(f"{key}={value}\n" for key, value in settings.items()))
        named = [Path(path) for path in re.findall(r"(?:^|\s|file://)(/\S+)", " ".join(settings.values()))]
        # An index on disk links to files beside it.
        paths = [path.parent if path.name == "simple" else path for path in named if path.exists()]
        return {"/etc/pip.conf": config} | {path: path for path in paths}


@contextlib.contextmanager
def open_engine():
    """With a folder that is not pytest's: podman needs short paths, and the containers' user must be let in."""
    with tempfile.TemporaryDirectory() as name:
        yield Docker() if docker_can("info") else Podman(Path(name)), Path(name)


@contextlib.contextmanager
def _own_network():
    """Moves this thread, and all that it starts meanwhile, into an empty network namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run(tool("ip"), "link", "set", "lo", "up")
            yield
        finally:
            libc.setns(before.fileno(), _CLONE_NEWNET)
