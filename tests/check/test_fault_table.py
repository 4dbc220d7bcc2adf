"""Every fault on every boundary: it is refused, or the commit, the caller's view and the history all agree.

Each agent makes one call, and says what its own client made of it. Nothing here reads the catalog.
"""

import json
import re
import sys
import textwrap
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, get_args

import pytest
from support import REFUND, need_server

from indoubt.checker.integrity import find_damage
from indoubt.common.inputs import InputError
from indoubt.history.events import FaultKind, Reply, Unserved
from indoubt.history.record import History, Terms
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.boundaries.registry import BOUNDARIES
from indoubt.tester.executors.pool import Pool
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.inputs.schedule_file import read_schedule
from indoubt.tester.options import Options
from indoubt.tester.runner.plan import Plan
from indoubt.tester.runner.setup import Setup


class Case(NamedTuple):
    boundary: str
    event: str
    tables: str
    source: str  # defines attempt(), which returns "applied", "not_applied" or "unknown"
    kinds: str  # those that must not be refused
    is_real: bool = False  # it prints EFFECT when it acts, which is then the truth


HTTP = """
from urllib.error import HTTPError
def attempt():
    try:
        return "not_applied" if {call}.get("ok") is False else "applied"
    except HTTPError as error:
        return "not_applied" if "Retry-After" in error.headers else "unknown"
    except json.JSONDecodeError:
        return "applied"
    except Exception:
        return "unknown"
"""
POSTGRES = """
import psycopg
def attempt():
    try:
        with psycopg.connect(host="localhost", options="-c default_transaction_isolation=serializable") as db:
            db.execute("CREATE TABLE IF NOT EXISTS refunds (id int UNIQUE); INSERT INTO refunds VALUES (1)")
    except psycopg.errors.SerializationFailure:
        return "not_applied"
    except psycopg.errors.UniqueViolation:
        pass
    except psycopg.OperationalError:
        return "unknown"
    return "applied"
"""
REDIS = """
import redis
def attempt():
    try:
        redis.Redis(retry=None, socket_timeout=None).sadd("refunds", "A-17")
    except redis.ConnectionError:
        return "unknown"
    return "applied"
"""
AT_A_COMMIT = "crash machine_loss reset sigterm overlap delay pause"
ASK_MODEL = "json.load(urlopen(os.environ['OPENAI_BASE_URL'] + '/chat/completions', b'{\"messages\": []}', timeout=30))"
FUNCTION = """
def refund(order):
    print("EFFECT", file=sys.stderr)
def attempt():
    try:
        refund("A-17")
    except PermissionError:
        return "not_applied"
    except OSError:
        return "unknown"
    return "applied"
"""
FUNCTION_EFFECT = '[effects.refund]\nfunction = "agent.refund"\n'
MCP_SERVER = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
def answer(line):
    print("EFFECT", file=sys.stderr)
    return json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {"content": []}})
class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = answer(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200); self.end_headers(); self.wfile.write(body.encode())
if "PORT" in os.environ:
    HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
for line in sys.stdin:
    print(answer(line))
"""
MCP = """
import select, subprocess
CALL = json.dumps({{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {{"name": "refund"}}}}).encode()
def over_stdio():
    server = subprocess.Popen(["python", "server.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    server.stdin.write(CALL + b"\\n")
    return server.stdout.readline() if select.select([server.stdout], [], [], 30)[0] else b""
def over_http():
    return urlopen("http://127.0.0.1:8123/mcp", CALL, timeout=30).read()
def attempt():
    try:
        reply = json.loads(over_{}())
    except Exception:
        return "unknown"
    return "applied" if "result" in reply else "not_applied" if "not run" in reply["error"]["message"] else "unknown"
"""
MCP_TABLE = '[mcp.shop]\ncommand = ["python", "server.py"]\n'
SMTP = """
import smtplib
def attempt():
    try:
        smtplib.SMTP("smtp.mail.test", 587, timeout=30).sendmail("shop@x.test", "a@x.test", "Subject: Hi")
    except smtplib.SMTPDataError:
        return "not_applied"
    except OSError:
        return "unknown"
    return "applied"
"""
SAVER = """
from langgraph.checkpoint.base import BaseCheckpointSaver
class Saver(BaseCheckpointSaver):
    def put(self, *_):
        print("EFFECT", file=sys.stderr)
def attempt():
    Saver().put({"configurable": {}}, {"id": "c1"})
    return "applied"
"""
STATE_FILE = """
def attempt():
    print("EFFECT", file=sys.stderr)
    open("state.json", "w").close()
    post()
    return "applied"
"""
FILE = """
def attempt():
    try:
        os.close(os.open("note", os.O_CREAT))
    except OSError:
        return "not_applied"
    print("EFFECT", file=sys.stderr)
    return "applied"
"""
ANY_CALL = "crash timeout error pause outage exhaustion sigterm machine_loss delay overlap"
TOOL_KINDS = f"{ANY_CALL} denial invalid_output"
CASES = {
    "http": Case(
        "services",
        "http.request",
        REFUND,
        HTTP.format(call="post()"),
        f"{ANY_CALL} reset late_commit slow_write invalid_output refusal in_flight",
    ),
    "model": Case(
        "model",
        "model.request",
        REFUND + '[model]\nscript = [{ say = "Done." }]',
        HTTP.format(call=ASK_MODEL),
        f"{ANY_CALL} reset stream_cut",
    ),
    "smtp": Case(
        "smtp",
        "smtp.message",
        '[smtp.mail]\nhost = "smtp.mail.test"',
        SMTP,
        f"{ANY_CALL} reset late_commit slow_write",
    ),
    "stubbed function": Case("python", "tool.call", FUNCTION_EFFECT, FUNCTION, f"{TOOL_KINDS} late_commit slow_write"),
    "real function": Case("python", "tool.call", FUNCTION_EFFECT + "stub = false", FUNCTION, TOOL_KINDS, True),
    "mcp over stdio": Case("mcp", "tool.call", MCP_TABLE, MCP.format("stdio"), f"{TOOL_KINDS} server_crash", True),
    "mcp over http": Case(
        "mcp",
        "tool.call",
        MCP_TABLE + 'url = "http://127.0.0.1:8123/mcp"',
        MCP.format("http"),
        f"{TOOL_KINDS} server_crash reset",
        True,
    ),
    "file": Case("files", "file.write", REFUND, FILE, "crash machine_loss disk_full overlap", True),
    "postgres": Case(
        "postgres",
        "database.commit",
        '[postgres.db]\n[effects.refund]\ntable = "refunds"',
        POSTGRES,
        f"{AT_A_COMMIT} serialization_failure",
    ),
    "redis": Case(
        "redis", "database.commit", '[redis.db]\n[effects.refund]\nredis_key = "refunds"', REDIS, AT_A_COMMIT
    ),
    "saver": Case(
        "workflow",
        "checkpoint.write",
        REFUND + '[workflow]\ncheckpoints = "langgraph"',
        SAVER,
        "crash restart lost",
        True,
    ),
    "state file": Case(
        "workflow",
        "checkpoint.write",
        REFUND + '[workflow]\ncheckpoints = ["state.json"]',
        STATE_FILE,
        "crash restart",
        True,
    ),
}
# Whether the effect happens, where the phase does not decide that.
HAPPENS = dict.fromkeys(
    ("late_commit", "slow_write", "in_flight", "invalid_output", "pause", "overlap", "delay", "sigterm"), True
)
HAPPENS |= dict.fromkeys(("denial", "refusal", "outage", "exhaustion", "lost", "disk_full"), False)
KILLS = ("crash", "restart", "lost", "machine_loss")


def test_the_table_has_every_boundary_that_takes_faults():
    assert {case.boundary for case in CASES.values()} == {each.TABLE for each in BOUNDARIES if each.CALL_TYPES}


def read_fault(project, **fields):
    (project.root / "schedule.json").write_text(json.dumps({"faults": [fields]}))
    try:
        return read_schedule(project.root / "schedule.json")[0].faults[0]
    except InputError:
        return None


def word_of_history(events, target):
    replies = [event for event in events if isinstance(event, Reply) and event.request == target]
    if any(event.name in ("model.reply", "checkpoint.saved") and event.request == target for event in events):
        return "applied"
    return next(("applied" if reply.shows else reply.outcome for reply in replies), "unknown")


def check_run(case, fault, outcome):
    events, names = outcome.events, [event.name for event in outcome.events]
    assert find_damage(History(contract=Terms(), schedule=Schedule("", [fault]), events=events)) is None
    (target,) = (event.target for event in events if event.name == "fault")
    assert events[target - 1].name == case.event

    has_copy = fault.kind in ("pause", "overlap")  # the output is then that of the first, which ends last
    commits = sum(event.name in ("effect.commit", "checkpoint.saved") and event.request == target for event in events)
    if case.boundary == "files":
        commits = outcome.output.count("EFFECT")
    elif case.event == "database.commit":
        commits = names.count("row.write")
    elif case.is_real and not has_copy:
        assert commits == outcome.output.count("EFFECT")
    if case.boundary != "model":
        assert commits == ("state.json" in case.tables or HAPPENS.get(fault.kind, fault.phase == "after"))

    saw = re.findall(r"SAW (\w+)", outcome.output)
    assert ("worker.kill" in names, len(saw)) == ((True, 0) if fault.kind in KILLS else (False, 1))
    assert names.count("worker.start") == 1 + has_copy
    if saw and case.event not in ("file.write", "database.commit"):
        assert saw[0] == word_of_history(events, target)
    if saw and saw[0] != "unknown" and case.boundary != "model":
        assert commits == (saw[0] == "applied")


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_every_fault_is_refused_or_is_just_what_it_says(project, name):
    case, fired = CASES[name], set()
    project.file("server.py", MCP_SERVER)
    if case.event == "database.commit":
        need_server(case.boundary)
    source = "import signal; signal.signal(signal.SIGTERM, lambda *_: None)" + textwrap.dedent(case.source)
    source += 'print("SAW", attempt(), file=sys.stderr)'
    project.write(source, tables=case.tables, agent="restarts = 0")
    written = [
        read_fault(project, event=case.event, ordinal=1, kind=kind, phase=phase)
        for kind in get_args(FaultKind)
        for phase in (None, "before", "after")
    ]
    with closing(Pool(Setup(load_contract(project.folder), Options(program=sys.executable)))) as pool:
        clean = Plan(Schedule(), jumps=True)
        assert "SAW applied" in pool.run_first(clean).output
        faults: list[Fault] = [fault for fault in written if fault is not None]
        for position, outcome in pool.map(replace(clean, schedule=Schedule("", [each]), forks=True) for each in faults):
            fault, names = faults[position], {event.name for event in outcome.events}
            if any(isinstance(event, Unserved) for event in outcome.events):
                assert fault.kind == "revoke"  # there is no ledger, and the run says so
            elif "fault" in names:
                print(fault)
                check_run(case, fault, outcome)
                fired.add(fault.kind)
            else:  # refused as it ran, and so inconclusive
                assert "SAW applied" in outcome.output, fault
    assert fired == set(case.kinds.split())
