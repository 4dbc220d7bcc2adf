import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import trustme
from ledgers import run_sql
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families
from servers import ServerProcess
from support import ROOT, indoubt, need, wait_for

from indoubt import Ledger, StoreError, Watch
from indoubt.watch.sources import Source

on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def test_curl_lines_written_for_healthchecks(server):
    single, many, reader = server.token("ping", "backup"), server.token("ping", "app/*"), server.token("reader")

    def curl(path, *words):
        command = [need("curl"), "-fsS", "-m", "10", "--retry", "5", *words, f"{server.url}/ping/{path}"]
        assert subprocess.check_output(command, text=True).startswith("HTTP/1.1 200" if "-I" in words else "OK")

    curl(f"{single}/start?rid=a&generation=g7")
    curl(f"{single}/start?rid=b")
    curl(f"{single}/fail?rid=b", "--http2", "--data-raw", "x" * 100_000 + "disk full")
    assert server.states(reader) == {"backup": "FAILED"}
    curl(f"{single}/", "-I")
    curl(f"{single}/log", "-d", "half way")
    curl(f"{single}/0?rid=a&create=1")
    curl(f"{many}/app%2Fsync/3")
    curl(f"{many}/app%2Fscan/no-work")
    assert server.states(reader) == {"app/scan": "OK", "app/sync": "FAILED", "backup": "FAILED"}
    job_record, receipts = server.service.receipt_store.history("backup", 10)
    assert [each.verdict for each in receipts] == ["STARTED", "STARTED", "FAIL", "OK", "LOG", "OK"]
    assert (receipts[2].note[-10:], job_record.summary.open_runs, job_record.summary.run.generation) == (
        "xdisk full",
        (),
        "g7",
    )


def test_many_pings_at_once_all_count(server):
    token = server.token("worker", "*")
    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(lambda n: server.ask(None, f"GET /ping/{token}/job{n % 8}").text, range(320)))
    assert set(answers) == {"OK"}
    assert [len(server.service.receipt_store.history(f"job{n}", 99)[1]) for n in range(8)] == [40] * 8
    assert server.service.receipt_store.check_seals() == {}


@on_sqlite
def test_bad_requests_get_a_4xx(server):
    token, start = server.token("admin"), "POST /v1/effects/start"
    worker, good = server.token("worker", "*"), {"key": "k", "token": "t", "payload": 1}
    for line, content, status in [
        (start, b"{", 400),
        (start, b'{"key": "\xff"}', 400),
        (start, b'{"key": "k", "token": "t", "payload": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400),
        (start, json.dumps(good | {"key": "a\0"}), 400),
        (start, json.dumps(good | {"key": "é" * 600}), 400),
        (start, json.dumps(good | {"leese": 5}), 400),
        (start, json.dumps(good | {"lease": 1e300}), 400),
        (start, json.dumps(good | {"owner": "x/" + "9" * 40}), 400),
        (start, json.dumps(good | {"payload": "x" * 17 * 2**20}), 400),
        ("POST /v1/effects/resolve", json.dumps({"key": "none", "committed": True}), 404),
        ("POST /v1/receipts", json.dumps({"job": "a", "verdict": "maybe"}), 400),
        ("POST /v1/receipts", json.dumps({"job": "a", "verdict": "OK", "note": "x" * 70_000}), 400),
        ("POST /v1/receipts", iter([b" " * 100_000] * 2), 413),
        ("POST /v1/schedules", json.dumps({"jobs": {"a": {"cron": "* * * * * *"}}}), 400),
        ("POST /v1/schedules", json.dumps({"jobs": {"a": {"generation": {"file": "x"}}}}), 400),
        ("GET /v1/receipts?job=a&most=-1", b"", 400),
        (f"GET /ping/{worker}", b"", 400),
        (f"GET /ping/{worker}/a/256", b"", 400),
        (f"GET /ping/{worker}/a%00", b"", 400),
        ("GET /v1/effects?after_job=a%00", b"", 400),
        ("GET /nothing", b"", 404),
        ("DELETE /v1/audit", b"", 405),
    ]:
        answer = server.ask(token, line, content=content)
        assert (answer.status_code, bool(answer.json()["message"])) == (status, True), (line, answer.text)
    for head, status in [
        (f"POST /ping/{worker}/a HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999999\r\n\r\n", b"413"),
        ("POST /v1/effects/start HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n", b"401"),
        ("GET /health HTTP/1.1\r\nHost: a\r\nLong: ".ljust(2**16, "x"), b"400"),
        ("nonsense\r\n\r\n", b"400"),
    ]:
        with socket.create_connection(("127.0.0.1", server.url.rpartition(":")[2]), timeout=30) as connection:
            connection.sendall(head.encode())
            assert connection.recv(100).split()[1] == status


@on_sqlite
def test_the_description_is_valid_and_the_metrics_parse(server):
    reader = server.token("reader")
    validate(description := server.ask(reader, "GET /openapi.json").json())
    assert description["components"]["schemas"]["StartCall"]["required"] == ["key", "token", "payload"]
    with Watch(server.url, token=server.token("worker", "*")).run('a"\\ b', every=60) as run:
        run.verdict = "FAIL"
    families = text_string_to_metric_families(server.ask(reader, "GET /metrics").text)
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["indoubt_job_state", 'a"\\ b', "FAILED"] == 1
    assert (samples["indoubt_job_healthy", 'a"\\ b'], samples["indoubt_requests_total", "/v1/receipts", "200"]) == (
        0,
        2,
    )


@on_sqlite
def test_the_commands_and_the_queue_through_a_server(server, tmp_path):
    (tmp_path / "watch.toml").write_text(f'receipts = "{server.url}"\n[jobs.a]\nevery = "1h"\ngrace = 0')

    def run(role, *words):
        token = server.token(role, *["a"] * (role == "worker"))
        return indoubt(*words, cwd=tmp_path, env={"INDOUBT_TOKEN": token, "INDOUBT_DB": server.url})

    assert "cannot be recorded" in run("reader", "watch", "audit").stdout
    assert run("scheduler", "watch", "schedule").stdout.endswith("1 schedule recorded, 0 unchanged.\n")
    assert run("worker", "watch", "run", "a", "--", "true").stderr == ""
    audit = run("reader", "watch", "audit")
    assert (audit.returncode, audit.stdout.split()[:2], f"clock: {server.url}" in audit.stdout) == (
        0,
        ["OK", "a"],
        True,
    )
    assert [run(role, "watch", "ack", "a").returncode for role in ("worker", "admin")] == [2, 0]
    assert "by admin" in run("worker", "watch", "history", "a").stdout
    with Ledger(server.url, token=server.token("worker", "default", queues=["default"])) as ledger:
        for number in range(510):
            begun = ledger.begin(f"k{number}", {"n": 2**70})
            assert ledger.commit(begun).status == "COMMITTED"
        assert (ledger.commit(begun).status, ledger.lookup("k0").receipt.payload) == ("REPLAY", {"n": 2**70})
        assert ledger.acknowledge(ledger.claim())
    assert len(json.loads(run("reader", "ledger", "list", "--json").stdout)) == 510
    assert run("reader", "ledger", "audit").stdout.startswith("Clean")


@on_sqlite
def test_an_audit_from_afar_knows_the_servers_generations(server, tmp_path):
    (tmp_path / "generation").write_text("g8")
    server.service.config.generations["a"] = Source(str(tmp_path / "generation"))
    server.ask(None, f"GET /ping/{server.token('ping', 'a')}?generation=g7")
    token = server.token("worker", "a")
    audit = indoubt("watch", "audit", server.url, cwd=tmp_path, env={"INDOUBT_TOKEN": token})
    assert (audit.returncode, audit.stdout.split()[0]) == (1, "UNKNOWN_GENERATION")


@on_sqlite
def test_the_manuals_worker_in_another_language(server):
    (program,) = re.findall(r"```js\n(.*?)```", (ROOT / "docs" / "server.md").read_text(), re.S)
    program = "const shop = { refund: async () => (console.log('sent'), { id: 5 }) };" + program + "console.log(result)"
    variables = {"INDOUBT_URL": server.url, "INDOUBT_TOKEN": server.token("worker", "default")}
    command = [need("node"), "--input-type=module", "--eval", program]
    outputs = [subprocess.check_output(command, env=variables, text=True) for _ in range(2)]
    assert outputs == ["sent\n{ id: 5 }\n", "{ id: 5 }\n"]
    refund = Ledger(server.url, token=variables["INDOUBT_TOKEN"]).effect(key="refund:{order}")(lambda order, amount: 0)
    assert refund("A-17", 40) == {"id": 5}


def test_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with closing(ServerProcess(str(tmp_path / "effects.db"), "--tls-cert", tmp_path / "server.pem")) as server:
        with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            Ledger(server.url, token=server.token("admin"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert Ledger(server.url, token=server.token("admin")).effect(key="k")(lambda: 5)() == 5
        server.process.terminate()
        assert (server.url[:18], server.process.wait()) == ("https://127.0.0.1:", 0)


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["--host", "0.0.0.0"], {}, "unencrypted"),
        (["--port", "0", "--tls-cert", "none.pem"], {}, "no certificate"),
        (["--port", "0"], {"INDOUBT_ALERTS": "pigeon://secret"}, "'pigeon'"),
    ],
)
def test_a_server_that_cannot_start_says_why(tmp_path, words, variables, cause):
    ran = indoubt("serve", *words, cwd=tmp_path, env=variables)
    assert (ran.returncode, cause in " ".join(ran.stderr.split()), "secret" in ran.stderr) == (2, True, False)


def test_a_server_finds_tampering_by_itself(tmp_path):
    with closing(ServerProcess(str(tmp_path / "effects.db"), "--interval", "10ms")) as server:
        worker, reader = server.token("worker", "a"), server.token("reader")
        for signal in ("fail", "0"):
            server.ask(None, f"GET /ping/{worker}/{signal}")
        run_sql(server.location, "DELETE FROM indoubt_documents WHERE space = 'receipt' AND body LIKE '%FAIL%'")
        wait_for(lambda: server.states(reader) == {"a": "TAMPERED"})


def test_a_client_needs_none_of_the_servers_libraries():
    program = "import sys, indoubt.ledger.remote, indoubt.watch.remote; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"starlette", "uvicorn", "httpx", "apprise", "asyncio"} & set(loaded)
