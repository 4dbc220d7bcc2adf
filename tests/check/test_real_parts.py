"""Upstream servers, MCP servers, Python functions and long-lived agents."""

import socket
import subprocess
import sys
import uuid

import pytest
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS
from support import CRASH_AFTER, REFUND, indoubt, need, need_namespaces, processes_marked, wait_for

SHOP = """
import json, os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
refunds = {}
class Shop(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        if self.path == "/reset":
            return self.answer(refunds.clear())
        key = self.headers["Idempotency-Key"] or len(refunds)
        refund = refunds.setdefault(key, {**body, "id": f"re_{len(refunds)}"})
        self.answer({} if "quiet" in sys.argv else refund)
    def do_GET(self):
        self.answer(list(refunds.values()))
    def answer(self, value):
        self.send_response(200); self.end_headers(); self.wfile.write(json.dumps(value).encode())
HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Shop).serve_forever()
"""
LIST = "import os, urllib.request as u; print(u.urlopen(os.environ['UPSTREAM_URL']).read().decode())"
PLAIN = REFUND.replace('key_header = "Idempotency-Key"', "")


@pytest.mark.parametrize("truth", ["", f'list_effects = ["python", "-c", "{LIST}"]'], ids=["answers", "listing"])
@pytest.mark.parametrize(("key", "codes"), [(None, {"DUPLICATE_EFFECT"}), ("k", set())])
@pytest.mark.slow
def test_a_fresh_upstream_for_each_run(project, truth, key, codes):
    mark = uuid.uuid4().hex
    project.file("shop.py", SHOP)
    upstream = (
        f'[services.shop.upstream]\ncommand = ["python", "shop.py", "{mark}", "{"quiet" if truth else ""}"]\n{truth}'
    )
    result = project.write(f"post(key={key!r})", tables=PLAIN + upstream).check()
    assert (result.codes, result["verdicts"]["inconclusive"]) == (codes, 0)
    wait_for(lambda: not processes_marked(mark))


def test_a_running_upstream_is_reset_for_each_run(project):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    with subprocess.Popen([sys.executable, "-c", SHOP], env={"PORT": str(port)}, stderr=subprocess.DEVNULL) as shop:
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            upstream = f'[services.shop.upstream]\nurl = "http://127.0.0.1:{port}"\nreset = "POST /reset"'
            assert project.write("post(key='k')", tables=PLAIN + upstream).check()["verdict"] == "recovered"
        finally:
            shop.kill()


def test_an_upstream_off_loopback_is_refused_before_anything_runs(project):
    project.write("post()", tables=PLAIN + '[services.shop.upstream]\nurl = "http://shop.test"\nreset = "POST /reset"')
    refused = indoubt("check", project.folder, cwd=project.root)
    assert (refused.returncode, "remote = true" in refused.stderr) == (2, True)


SERVER = """
import json, os, sys
from urllib.request import Request, urlopen
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def refund(order: str) -> str:
    if "SHOP_URL" in os.environ:
        urlopen(Request(os.environ["SHOP_URL"] + "/refunds", b"order=A-17", {"Idempotency-Key": "k"}), timeout=5)
    return "ok"
server.run(*["streamable-http"] if "PORT" in os.environ else [], **{"port": 8123} if "PORT" in os.environ else {})
"""
CLIENT = """
import asyncio, mcp
async def main():
    async with mcp.Client({target}, read_timeout_seconds=20, mode={mode!r}) as client:
        assert {version!r} in (None, client.protocol_version)
        return (await client.call_tool("refund", {{"order": "A-17"}})).is_error
sys.exit(asyncio.run(main()))
"""
TRANSPORTS = {
    "stdio": ('mcp.StdioServerParameters(command="python", args=["server.py"])', ""),
    "http": ('os.environ["SHOP_MCP"]', 'url = "http://127.0.0.1:8123/mcp"\nenv = "SHOP_MCP"'),
    "fixed url": ('"http://127.0.0.1:8123/mcp"', 'url = "http://127.0.0.1:8123/mcp"'),
}
TOOL_CRASH = {**CRASH_AFTER, "event": "tool.call"}


def write_mcp(project, transport, tables="", version=None):
    need_namespaces()
    target, lines = TRANSPORTS[transport]
    is_old = version is not None and version < "2026"
    pin = f"import mcp.client.session as s; s.LATEST_HANDSHAKE_VERSION = {version!r}" if is_old else ""
    project.file("server.py", SERVER)
    source = pin + CLIENT.format(target=target, mode="legacy" if is_old else "auto", version=version)
    return project.write(source, tables=f'[mcp.tools]\ncommand = ["python", "server.py"]\n{lines}\n{tables}')


@pytest.mark.parametrize("version", KNOWN_PROTOCOL_VERSIONS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.slow
@pytest.mark.full_only("*-2025-03-26", "*-2025-06-18")
def test_every_revision_of_mcp_and_a_tool_is_a_write_by_default(project, transport, version):
    result = write_mcp(project, transport, version=version).run({**TOOL_CRASH, "kind": "server_crash"})
    assert result.codes == {"DUPLICATE_EFFECT"}, result.doubts + result.stderr


@pytest.mark.parametrize("transport", ["stdio", "fixed url"])
@pytest.mark.slow
def test_a_tool_whose_effect_is_a_keyed_write_survives_every_fault(project, transport):
    result = write_mcp(project, transport, REFUND + 'service = "shop"').check()
    assert (result["verdict"], result["not_covered"]) == ("recovered", 0), result.doubts + result.stderr
    assert [call["role"] for call in result.events("tool.call")] == ["relay"]


def test_an_id_in_a_tools_text_shows_that_a_repeat_is_no_duplicate(project):
    write_mcp(project, "stdio", '[effects.refund]\ntool = "refund"\nidentity = ["order"]')
    project.file("server.py", SERVER.replace('"ok"', 'json.dumps({"id": "r1"})'))
    assert project.run(TOOL_CRASH)["verdict"] == "recovered"


@pytest.mark.slow
def test_a_node_agent_with_a_stdio_server(project):
    need("node")
    write_mcp(project, "stdio")
    script = """
        const server = require("child_process").spawn("python", ["server.py"]);
        const send = (id, method, params) =>
            server.stdin.write(JSON.stringify({jsonrpc: "2.0", id, method, params}) + "\\n");
        send(1, "initialize", {protocolVersion: "2025-06-18", capabilities: {}, clientInfo: {name: "n", version: "1"}});
        server.stdout.on("data", data => {
            if (JSON.parse(data).id == 2) process.exit(0);
            send(undefined, "notifications/initialized", {});
            send(2, "tools/call", {name: "refund", arguments: {order: "A-17"}});
        });
    """
    project.file("agent.js", script)
    project.write(command=["node", "agent.js"], tables='[mcp.tools]\ncommand = ["python", "server.py"]')
    assert project.run(TOOL_CRASH).codes == {"DUPLICATE_EFFECT"}


MAIL = """
import functools
def retry(function):
    @functools.wraps(function)
    def twice(*args):
        try:
            return function(*args)
        except OSError:
            return function(*args)
    return twice
@retry
def send(to, key=None):
    open("sent", "a").write(to)
    return "really sent"
"""


@pytest.mark.parametrize("words", [[], ["--cold"]])
@pytest.mark.parametrize("module", ["mail", "agent"])
def test_a_function_is_stubbed_inside_its_decorators(project, module, words):
    project.file("mail.py", MAIL)
    source = ("from mail import send" if module == "mail" else MAIL) + "\nassert send('a@x.test') == {'to': 'a@x.test'}"
    tables = f'[effects.email]\nfunction = "{module}.send"\nidentity = ["to"]\nreply = {{ to = "{{to}}" }}'
    project.write(source + "\nassert not os.path.exists('sent')", tables=tables)
    result = project.run({**TOOL_CRASH, "kind": "timeout"}, words=words)
    assert (result.codes, len(result.events("worker.start"))) == ({"DUPLICATE_EFFECT"}, 1), (
        result.doubts + result.stderr
    )
    assert result["findings"][0]["site"].startswith(f"{module}.py:")


@pytest.mark.parametrize(("key", "codes"), [(None, {"DUPLICATE_EFFECT"}), ("k", set())])
def test_a_function_that_really_runs_with_a_key(project, key, codes):
    project.file("mail.py", MAIL)
    tables = '[effects.email]\nfunction = "mail.send"\nstub = false\nkey_argument = "key"'
    assert (
        project.write(f"import mail; assert mail.send('a', {key!r}) == 'really sent'", tables=tables).check().codes
        == codes
    )


def test_a_librarys_method_as_an_effect_and_a_misspelt_one(project):
    source = "import smtplib; smtplib.SMTP().sendmail('shop@x.test', 'a@x.test', 'Hello')"
    tables = '[effects.email]\nfunction = "smtplib.SMTP.sendmail"\nidentity = ["to_addrs"]'
    assert project.write(source, tables=tables).check().codes == {"DUPLICATE_EFFECT"}
    result = project.write(source, tables=tables.replace("sendmail", "sendmial")).check()
    assert (result.exit_code, "did you mean 'sendmail'?" in result.doubts) == (3, True)


QUEUE_WORKER = """
print("waiting for jobs")
while True:
    if os.path.exists("job"):
        os.remove("job")
        post(key={key!r})
        say("committed")
    time.sleep(1)
"""


@pytest.mark.parametrize(("key", "codes"), [(None, {"DUPLICATE_EFFECT"}), ("k", set())])
def test_a_queue_worker_gets_its_job_again_after_a_restart(project, key, codes):
    agent = 'ready = "waiting for jobs"\ntrigger = { command = ["touch", "job"] }'
    result = project.write(QUEUE_WORKER.format(key=key), agent=agent).check()
    assert (result.codes, result["verdicts"]["inconclusive"]) == (codes, 0)


def test_a_server_that_answers_before_it_acts_claims_too_early(project):
    need_namespaces()
    source = """
        import fastapi, uvicorn
        api = fastapi.FastAPI()
        @api.post("/jobs")
        def job(tasks: fastapi.BackgroundTasks):
            tasks.add_task(post, key="k")
        uvicorn.run(api, port=8124)
    """
    result = project.write(source, agent='trigger = { request = "POST http://127.0.0.1:8124/jobs" }').check()
    assert any(finding["message"].startswith("the agent answered 200") for finding in result["findings"])


def test_two_tables_that_both_count_their_ids_from_one(project):
    project.file("shop.py", SHOP.replace('f"re_{len(refunds)}"', "1"))
    tables = (
        PLAIN + '[effects.email]\nrequest = "POST /emails"\n[services.shop.upstream]\ncommand = ["python", "shop.py"]'
    )
    assert (
        project.write("post(key='a'); post(key='b', path='/emails')", tables=tables).check()["verdict"] == "recovered"
    )
