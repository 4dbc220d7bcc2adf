"""Helpers for tests that run the real command."""

import base64
import json
import os
import shutil
import socket
import stat
import subprocess
import sys
import textwrap
import threading
import time
import tomllib
import zlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SPECIMENS = ROOT / "tests" / "specimens"
BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}

CONFINE = [sys.executable, str(ROOT / "tests" / "confine.py")]
AS_IN_DOCKER = "unshare,mount,pidfd_getfd"
NO_NAMESPACES = [*CONFINE, "--deny", AS_IN_DOCKER]

REFUND = """
[services.shop]
env = "SHOP_URL"

[effects.refund]
request = "POST /refunds"
identity = ["order"]
key_header = "Idempotency-Key"
"""

PRELUDE = """\
import json, os, sys, time
from urllib.request import Request, urlopen

def post(body=None, key=None, path="/refunds", timeout=30):
    data = json.dumps({"order": "A-17"} if body is None else body).encode()
    request = Request(os.environ["SHOP_URL"] + path, data, {"Idempotency-Key": key} if key else {})
    with urlopen(request, timeout=timeout) as reply:
        return json.load(reply)

def say(status, **more):
    print(json.dumps({"status": status, **more}))

"""

# Each takes an hour, so the test ends only if the clock jumps.
WAITS = {
    "sleep": "time.sleep(3600)",
    "event": "import threading; threading.Event().wait(3600)",
    "queue": "import queue\ntry: queue.Queue().get(timeout=3600)\nexcept queue.Empty: pass",
    "simple queue": "import queue\ntry: queue.SimpleQueue().get(timeout=3600)\nexcept queue.Empty: pass",
    "join": "import threading\nt = threading.Timer(9e4, print); t.daemon = True; t.start(); t.join(3600)",
    "asyncio": "import asyncio; asyncio.run(asyncio.sleep(3600))",
    "select": "import select; select.select([], [], [], 3600)",
    "child": "import subprocess; subprocess.run([sys.executable, '-c', 'import time; time.sleep(3600)'])",
    "daemon": "import os\nif not os.fork(): os.setsid(); time.sleep(3600); os._exit(0)\nos.wait()",
    "alarm": "import signal; signal.signal(signal.SIGALRM, lambda *_: None); signal.alarm(3600); signal.pause()",
}

# A tool loop with no SDK, so that it starts at once.
MODEL_LOOP = """
import inspect
def run(tools, messages, instructions="Help."):
    names = {tool.__name__: tool for tool in tools}
    fields = lambda tool: {name: {"type": "string"} for name in inspect.signature(tool).parameters}
    shape = lambda tool: {"properties": fields(tool), "required": list(fields(tool))}
    schemas = [{"name": name, "parameters": shape(tool)} for name, tool in names.items()]
    while True:
        body = {"model": "m", "messages": [{"role": "system", "content": instructions}, *messages]}
        body["tools"] = [{"type": "function", "function": schema} for schema in schemas]
        with urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json.dumps(body).encode(), 9) as reply:
            messages.append(said := json.load(reply)["choices"][0]["message"])
        for call in said.get("tool_calls") or ():
            try: result = names[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
            except Exception as error: result = f"Error: {error!r}"
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
        if not said.get("tool_calls"):
            return said["content"]
user = lambda text: [{"role": "user", "content": text}]
"""

CRASH_AFTER = {"event": "http.request", "ordinal": 1, "kind": "crash", "phase": "after"}
TIMEOUT_BEFORE = {"event": "http.request", "ordinal": 1, "kind": "timeout", "phase": "before"}


def allowing(listener, tables=REFUND):
    return f'{tables}[network]\nallow = ["127.0.0.1:{listener.port}"]'


def visit(listener):
    """Source for how often the listener has been reached: the only state that can outlast a run."""
    return f"int(urlopen({listener.url!r}, timeout=30).headers['Visit'])"


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need(program):
    return shutil.which(program) or missing(f"{program} is not installed")


def need_server(kind):
    if kind == "redis":
        need("redis-server")
    elif not (shutil.which("initdb") or any(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        missing("PostgreSQL is not installed")


def need_namespaces():
    probe = [need("unshare"), "--user", "--map-root-user", "--net", "true"]
    if subprocess.run(probe, capture_output=True, check=False).returncode:
        missing("this system permits no namespaces")


def indoubt(*words, cwd=None, prefix=(), env=None, stdin=""):
    command = [*prefix, str(BIN / "indoubt"), *map(str, words)]
    variables = ENVIRONMENT | (env or {})
    return subprocess.run(
        command, cwd=cwd, env=variables, input=stdin, capture_output=True, text=True, timeout=600, check=False
    )


def graded_runs(out):
    """Of a check that was run with `--shard 1/1`, which writes out its runs."""
    runs = json.loads((out / "shard-1-of-1.json").read_text())["report"]["graded_runs"]
    return [run | {"events": json.loads(zlib.decompress(base64.b64decode(run["packed_events"])))} for run in runs]


class Result(dict):
    """A --json report, with the command's exit code."""

    def __init__(self, process, cwd):
        assert process.stdout.startswith("{"), process.stderr
        super().__init__(json.loads(process.stdout))
        self.exit_code, self.stderr, self.cwd = process.returncode, process.stderr, cwd
        self.codes = {finding["code"] for finding in self["findings"]}
        self.doubts = "\n".join(remark["message"] for remark in self["remarks"] if remark["kind"] == "inconclusive")

    def events(self, name=None):
        lines = (self.cwd / self["history_file"]).read_text().splitlines()[1:-1]
        return [event for event in map(json.loads, lines) if name in (None, event["event"])]


class Project:
    def __init__(self, root):
        self.root = root
        self.folder = root / "agent"
        self.folder.mkdir()

    def write(self, source="", *, tables=REFUND, agent="", command=("python", "agent.py"), prelude=PRELUDE):
        self.file("agent.py", prelude + textwrap.dedent(source))
        self.file("indoubt.toml", f"[agent]\ncommand = {json.dumps(command)}\n{agent}\n{tables}")
        return self

    def file(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def draft(self, source, *command, prelude=PRELUDE, **options):
        """`init`, with the contract that it wrote as the result's `tables`."""
        self.file("agent.py", prelude + textwrap.dedent(source))
        drafted = indoubt("init", "--", *(command or ("python", "agent.py")), cwd=self.folder, **options)
        drafted.tables = tomllib.loads((self.folder / "indoubt.toml").read_text())
        drafted.words = " ".join(drafted.stdout.split())
        return drafted

    def add_line(self, table, line):
        path = self.folder / "indoubt.toml"
        path.write_text(path.read_text().replace(f"[{table}]\n", f"[{table}]\n{line}\n"))

    def check(self, *words, depth=1, path=None, **options):
        words = ["check", path or self.folder, "--depth", depth, "--json", *words]
        return Result(indoubt(*words, cwd=self.root, **options), self.root)

    def runs(self, *words, **options):
        """The faults and the events of each run of a check."""
        self.check("--shard", "1/1", *words, **options)
        return [(run["schedule"]["faults"], run["events"]) for run in graded_runs(self.root / ".indoubt")]

    def run(self, *faults, words=(), **options):
        (self.root / "schedule.json").write_text(json.dumps({"seed": "test", "faults": faults}))
        return self.check("--schedule", "schedule.json", *words, **options)


class System(Project):
    """A project that is checked with or without namespaces, as root or as an ordinary user."""

    def __init__(self, root, *, has_namespaces, is_root):
        super().__init__(root)
        self.has_namespaces = has_namespaces
        self.guard = "namespace" if has_namespaces else "seccomp"
        self._drops_root = not is_root and os.getuid() == 0
        self.prefix = list(CONFINE)
        if self._drops_root:
            self.prefix.append("--nobody")
        if not has_namespaces:
            self.prefix += ["--deny", AS_IN_DOCKER]

    def hand_over(self):
        if self._drops_root:
            subprocess.run(["chown", "-hR", "65534:65534", self.root], check=True)

    def check(self, *words, **options):
        self.hand_over()
        return super().check(*words, prefix=self.prefix, **options)

    def init(self, *command, **options):
        self.hand_over()
        drafted = indoubt("init", "--", *command, cwd=self.folder, prefix=self.prefix, **options)
        assert drafted.returncode == 0, drafted.stdout + drafted.stderr
        return drafted


def fingerprint(folder):
    """All that could show that something in a folder has changed."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[path] = status.st_mode, status.st_mtime_ns, status.st_nlink, content
    return found


class Listener:
    """A loopback server that counts its visitors, and answers each with an empty 200."""

    def __init__(self, path=None):
        self.visits = 0
        if path:
            self.socket = socket.create_server(str(path), family=socket.AF_UNIX)
        else:
            self.socket = socket.create_server(("127.0.0.1", 0))
            self.port = self.socket.getsockname()[1]
            self.url = f"http://127.0.0.1:{self.port}/"
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        while True:
            try:
                visitor, _ = self.socket.accept()
            except OSError:
                return
            self.visits += 1
            with visitor:
                visitor.recv(65536)
                visitor.sendall(
                    b"HTTP/1.1 200 OK\r\nVisit: %d\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % self.visits
                )

    def close(self):
        self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


def processes_marked(mark):
    """Live processes that have `mark` in their environment or command line."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if mark.encode() in (folder / "environ").read_bytes() + (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result
