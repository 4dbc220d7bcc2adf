"""One PostgreSQL server of a check's own. It is started for each run, from files that are put back in between."""

import functools
import os
import re
import shutil
import signal
import socket
import struct
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from indoubt.tester.boundaries.data.postgres import wire
from indoubt.tester.boundaries.data.postgres.data_folder import DataFolder, FileChange
from indoubt.tester.boundaries.data.servers import PATIENCE_SECONDS, ServerProcess, Servers, hand_over
from indoubt.tester.errors import CannotStartError, UnservedError

OWN_NAME = b"postgres"  # of the user and the database that every client gets

_HOW_TO_INSTALL = "PostgreSQL's server is not installed. On Debian or Ubuntu, run: sudo apt-get install postgresql"
_EMPTY_BYTES = 40 * 2**20  # of files and memory
_SETTINGS = """
listen_addresses = ''
unix_socket_directories = '..'
shared_buffers = 16MB
wal_buffers = 256kB
max_connections = 60
max_worker_processes = 0
max_wal_senders = 0
wal_level = minimal
min_wal_size = 2MB
max_wal_size = 64MB
wal_recycle = off
wal_init_zero = off
fsync = off
full_page_writes = off
autovacuum = off
bgwriter_lru_maxpages = 0
checkpoint_timeout = 1d
dynamic_shared_memory_type = mmap
huge_pages = off
jit = off
deadlock_timeout = 10ms
log_min_messages = fatal
timezone = UTC
indoubt.clock = '0'
indoubt.is_seeding = off
"""
# What initdb makes is the same every time, and takes it most of a second.
_empty_files: dict[Path, bytes | None] = {}


@functools.cache
def find_programs() -> Path:
    packaged = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    newest_first = sorted(packaged, key=lambda path: -int(re.findall(r"\d+", f"0 {path}")[-1]))
    found = shutil.which("initdb", path=os.pathsep.join([os.environ.get("PATH", ""), *map(str, newest_first)]))
    if found is None:
        raise CannotStartError(_HOW_TO_INSTALL)
    return Path(found).resolve().parent


class Postgres:
    def __init__(self, servers: Servers, service: str) -> None:
        self.is_spoiled = False
        self._servers, self._service = servers, service
        with servers.seed_lock:
            if service not in servers.seeds:
                servers.seeds[service] = _make_empty(servers)
                servers.seed_bytes[service] = _EMPTY_BYTES
        self.process = ServerProcess(servers.new_folder())
        self._path = self.process.folder / "data"
        self._files = DataFolder(servers.seeds[service], self._path)

    def begin_run(self, changes: list[FileChange]) -> None:
        self._files.reset(changes)

    def connect(self) -> socket.socket:
        if self.process.pid is None:
            self.process.start([str(find_programs() / "postgres"), "-D", "data"], stopped_by=signal.SIGQUIT)
            self.process.wait_until(self._is_ready)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.process.folder / ".s.PGSQL.5432"))
        return connection

    def gate_of(self, backend: int) -> Path:
        return self.process.folder / f"gate-{backend}"

    def ask(self, database: bytes, sql: str) -> object:
        """For a query whose one value is JSON."""
        try:
            return self._ask(database, sql)
        except OSError as error:
            raise UnservedError(f"PostgreSQL did not answer: {error}") from None

    def _ask(self, database: bytes, sql: str) -> object:
        parameters = {b"user": OWN_NAME, b"database": database, b"client_encoding": b"UTF8"}
        answer = None
        with closing(self.connect()) as connection, connection.makefile("rb") as replies:
            connection.settimeout(PATIENCE_SECONDS)
            query = wire.message(b"Q", sql.encode() + b"\0")
            connection.sendall(wire.startup(wire.PROTOCOL_3, parameters) + query + wire.message(b"X", b""))
            while head := replies.read(5):
                kind, size = struct.unpack("!cI", head)
                body = replies.read(size - 4)
                if kind == b"E":
                    raise UnservedError(f"PostgreSQL said: {wire.read_fields(body)[b'M'].decode(errors='replace')}")
                if kind == b"D":
                    answer = msgspec.json.decode(body[6:] or b"null")
        return answer

    def save(self) -> list[FileChange]:
        """It stops, and so writes out all that it holds."""
        self._stop(signal.SIGINT)
        return self._files.find_changes()

    def keep_as_seed(self) -> None:
        self._stop(signal.SIGINT)
        shutil.rmtree(self._servers.seeds[self._service])
        seed = self._servers.seeds[self._service] = self._path.rename(self._servers.new_folder() / "data")
        self._servers.seed_bytes[self._service] = sum(each.stat().st_size for each in seed.rglob("*"))
        self.is_spoiled = True

    def end_run(self) -> None:
        self._stop(signal.SIGQUIT)

    def _stop(self, number: int) -> None:
        if self.process.pid is not None:
            self.process.stop(number)

    def _is_ready(self) -> bool:
        with suppress(FileNotFoundError):
            return b"\nready" in (self._path / "postmaster.pid").read_bytes()
        return False


def _make_empty(servers: Servers) -> Path:
    programs, path = find_programs(), servers.new_folder() / "data"
    if not _empty_files:
        with closing(ServerProcess(servers.new_folder())) as process:
            made = process.folder / "data"
            options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            process.run([str(programs / "initdb"), *options, "--wal-segsize=1", "data"])
            (made / "postgresql.conf").write_text(_SETTINGS)
            hand_over(shutil.copyfile(Path(__file__).with_name("setup.sql"), process.folder / "setup.sql"))
            for database in ("template1", "postgres"):
                single = [str(programs / "postgres"), "--single", "-j", "-D", "data", "-c", "exit_on_error=on"]
                process.run([*single, database], "setup.sql")
            files = {each.relative_to(made): None if each.is_dir() else each.read_bytes() for each in made.rglob("*")}
        _empty_files.update(files)
    path.mkdir()
    for name, content in sorted(_empty_files.items()):
        if content is None:
            (path / name).mkdir()
        else:
            (path / name).write_bytes(content)
    return path
