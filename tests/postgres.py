"""A PostgreSQL cluster of the tests' own, with a standby or a pooler if need be, on loopback."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg
from support import missing, wait_for

_USER = "nobody" if os.geteuid() == 0 else None  # neither program runs as root


def find_binaries():
    places = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), os.environ["PATH"]]
    found = shutil.which("initdb", path=os.pathsep.join(map(str, places)))
    return found and Path(found).resolve().parent


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="indoubt-postgres-"))
    if _USER:
        shutil.chown(folder, _USER)
    return folder


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


class Cluster:
    def __init__(self, standby_of=None):
        self.folder, self.port = _new_folder(), _free_port()
        self._numbers = itertools.count()
        if standby_of is None:
            self._run("initdb", "--username=tester", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        else:
            self._run("pg_basebackup", "--dbname", standby_of.url(""), "-R", "--checkpoint=fast", "--no-sync")
        self.start()

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def new_database(self):
        name = f"ledger{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def url(self, database):
        return f"postgresql://tester@127.0.0.1:{self.port}/{database}"

    def close(self):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def _run(self, program, *words):
        command = [find_binaries() / program, *words, "--pgdata", self.folder / "data"]
        subprocess.run(command, user=_USER, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)


class Pooler:
    """PgBouncer in transaction mode, with fewer connections to the server than it has clients."""

    def __init__(self, cluster):
        places = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
        self._program = shutil.which("pgbouncer", path=places) or missing("PgBouncer is not installed")
        self.folder, self.port, self._cluster = _new_folder(), _free_port(), cluster
        (self.folder / "users").write_text('"tester" ""\n')
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_login_retry = 0\n"
        )
        self.start()

    def start(self):
        self._process = subprocess.Popen([self._program, "--quiet", "pooler.ini"], user=_USER, cwd=self.folder)
        wait_for(self._is_listening)

    def crash(self):
        self._process.kill()
        self._process.wait()

    def in_front_of(self, url):
        return url.replace(f":{self._cluster.port}/", f":{self.port}/")

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
