"""Agents written with their frameworks' default settings, and `init` as a new user meets it."""

import json
import shutil
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import ROOT, indoubt, need_namespaces

EXAMPLES = ROOT / "examples" / "agents"
NAMES = sorted(folder.name for folder in EXAMPLES.iterdir())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.full_only("fastapi", "langgraph")
def test_the_faulty_example_is_caught_and_the_fixed_one_passes(project, name):
    faulty, fixed = (project.check(path=EXAMPLES / name / kind) for kind in ("faulty", "fixed"))
    assert "DUPLICATE_EFFECT" in faulty.codes, faulty.doubts + faulty.stderr
    assert (fixed["findings"], fixed["workers"], fixed["not_covered"]) == ([], "forked", 0)
    # Stripe saves a 500 under its key, so an agent with a stable key can only stop. Nothing else may stop it.
    stops = [each["schedule"]["faults"][0].get("status") for each in fixed["remarks"]]
    assert (fixed["verdict"], set(stops)) == (
        ("contained_failure", {500}) if name == "anthropic" else ("recovered", set())
    )
    assert faulty["verdicts"]["inconclusive"] == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
@pytest.mark.full_only("anthropic", "mcp", "openai-agents", "pydantic-ai")
def test_init_then_check_finds_the_fault_with_no_edit(project, name):
    need_namespaces()
    shutil.copytree(EXAMPLES / name / "faulty", project.folder, dirs_exist_ok=True)
    (project.folder / "indoubt.toml").unlink()
    words = ["--", "python", "agent.py"]
    if name == "fastapi":
        words = ["--", "uvicorn", "app:api", "--port", "8000"]
        assert "--trigger 'POST http://127.0.0.1:8000/" in indoubt("init", *words, cwd=project.folder).stdout
        words[:0] = ["--trigger", "POST http://127.0.0.1:8000/tickets", "--trigger-json", '{"text": "Refund A-17"}']
        schema = '{"type": "object", "required": ["order", "amount"], "properties": {"order": {}, "amount": {}}}'
        project.file("app.py", (project.folder / "app.py").read_text().replace('{"type": "object"}', schema))
    drafted = indoubt("init", *words, cwd=project.folder)
    assert drafted.returncode == 0, drafted.stdout + drafted.stderr
    result = project.check()
    assert "DUPLICATE_EFFECT" in result.codes, result.doubts + result.stderr


def test_init_finds_a_url_variable_and_never_overwrites(project):
    project.write("post({'order': 'A-17', 'amount': 40}, key='k')")
    assert indoubt("init", "--", "python", "agent.py", cwd=project.folder).returncode == 2
    assert indoubt("init", "--output", "new.toml", "--", "python", "agent.py", cwd=project.folder).returncode == 0
    drafted = tomllib.loads((project.folder / "new.toml").read_text())
    assert drafted["services"] == {"shop": {"env": "SHOP_URL"}}
    effect = {"service": "shop", "request": "POST /refunds", "identity": ["order"], "unconfirmed_key": True}
    assert drafted["effects"] == {"refunds": effect}


def test_init_finds_one_fixed_host_after_another_and_tells_the_model_from_the_services(system):
    source = """
        ask = Request("https://llm.vendor.test/v1/chat/completions", b'{"model": "m", "messages": []}')
        assert json.load(urlopen(ask, timeout=9))["choices"]
        urlopen("https://api.shop.test/refunds", b"order=A-17", 9)
        urlopen("http://hooks.shop.test:8080/notices", b"to=a", 9)
    """
    (system.write(source).folder / "indoubt.toml").unlink()
    system.init("python", "agent.py")
    drafted = tomllib.loads((system.folder / "indoubt.toml").read_text())
    assert drafted["model"] == {"host": "llm.vendor.test", "script": [{"say": "Done."}]}
    assert [each.get("host") for each in drafted["services"].values()] == [
        None,
        "api.shop.test",
        "hooks.shop.test:8080",
    ]
    assert system.check(depth=0)["verdict"] == "recovered"


@pytest.mark.parametrize(("cap", "steps"), [(5, 2), (1, 1)])
@pytest.mark.slow
@pytest.mark.full_only("5-2")
def test_a_script_is_recorded_from_an_endpoint_within_the_cap(project, cap, steps):
    need_namespaces()
    keys = []

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            keys.append((self.path, self.headers["Authorization"], request["stream"]))
            call = {"id": "c1", "function": {"name": "refund", "arguments": '{"order": "Z-9", "amount": 7}'}}
            message = {"content": "Refunded."} if len(keys) > 1 else {"tool_calls": [call]}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps({"id": "x-1", "choices": [{"message": {"role": "assistant", **message}}]}).encode()
            )

    shutil.copy(EXAMPLES / "langgraph" / "faulty" / "agent.py", project.folder)
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        words = [
            "--record",
            f"http://127.0.0.1:{server.server_port}/v1",
            "--max-calls",
            cap,
            "--",
            "python",
            "agent.py",
        ]
        indoubt("init", *words, cwd=project.folder, env={"OPENAI_API_KEY": "SECRET"})
        server.shutdown()
    text = (project.folder / "indoubt.toml").read_text()
    script = [{"tool": "refund", "args": {"order": "Z-9", "amount": 7}}, {"say": "Refunded."}]
    assert tomllib.loads(text)["model"]["script"] == script[:steps]
    assert keys == [("/v1/chat/completions", "Bearer SECRET", False)] * steps
    assert "SECRET" not in text
