"""A real PostgreSQL on loopback, and fixtures that run a test on both back ends."""

import contextlib
import functools
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import processes

PASSWORD = "pw-of-the-tests"
_USER = "petalgate"


@functools.cache
def _programs():
    """The folder of the server's programs, which Debian keeps off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or (debian and debian[-1])
    assert found, "the tests need PostgreSQL's server: run make install-programs"
    return Path(found).resolve().parent


def query(url, sql, *values):
    """Runs one statement, with %s placeholders. Returns its rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True, connect_timeout=30) as connection:
        cursor = connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []


class Postgres:
    """A server with its own folder and port. Use it in `with`, or call `close`."""

    def __init__(self, *, fsync=False):
        """Without `fsync`, commits survive all but a crash of the machine."""
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._as_user = []
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            # Popen's own `user` needs a full fork, in which gRPC's fork handlers can crash.
            self._as_user = [
                "setpriv",
                f"--reuid={nobody.pw_uid}",
                f"--regid={nobody.pw_gid}",
                "--clear-groups",
            ]
        self.port = processes.free_port()
        self._fsync = fsync
        self._numbers = itertools.count()
        self._server = None
        self._frozen = []
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = ["--auth=scram-sha-256", "--pwfile=password", "--no-sync", "--no-locale", "--encoding=UTF8"]
        command = [*self._as_user, _programs() / "initdb", "--pgdata=data", f"--username={_USER}", *options]
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=self._folder)
        assert done.returncode == 0, done.stderr
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return (self._folder / "log").read_text(errors="replace")

    def url(self, name="postgres"):
        return f"postgresql://{_USER}:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """Returns the URL of an empty database."""
        name = f"test_{next(self._numbers)}"
        query(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        """Returns once it takes connections. It may be running already."""
        if self._server:
            return
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        settings |= {"fsync": self._fsync, "shared_buffers": "32MB", "max_connections": 200}
        command = [
            *self._as_user,
            _programs() / "postgres",
            "-D",
            "data",
            *(f"--{k}={v}" for k, v in settings.items()),
        ]
        with (self._folder / "log").open("wb") as log:
            self._server = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                cwd=self._folder,
            )
        processes._reaper().stdin.write(b"+%d\n" % self._server.pid)

        def is_ready():
            assert self._server.poll() is None, self.log
            return "ready to accept connections" in self.log

        processes.wait_for(is_ready, "PostgreSQL")

    def stop(self, *, crash=False):
        """Ends every session. After a `crash`, the next start recovers from the write-ahead log."""
        if not self._server:
            return
        self.thaw()
        self._server.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._server.wait(60)
        processes._reaper().stdin.write(b"-%d\n" % self._server.pid)
        self._server = None

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def freeze(self):
        """Connections stay open and new ones are accepted, but nothing is answered until `thaw`."""
        server = psutil.Process(self._server.pid)
        server.suspend()
        self._frozen = [server, *server.children()]
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self._folder)


@pytest.fixture(scope="session")
def _postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres(_postgres_server):
    """The one server of this pytest process. A test may leave it stopped or frozen."""
    yield _postgres_server
    _postgres_server.thaw()
    _postgres_server.start()


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_database()


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def module_database(request):
    """Like `database`, for all the tests of a file."""
    return request.getfixturevalue("_postgres_server").new_database() if request.param == "postgres" else None


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    """The value of --database for each back end: None, then the URL of an empty database."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None
