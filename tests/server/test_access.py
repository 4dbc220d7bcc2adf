"""Every route with every role, and what a worker must not do."""

import re
from contextlib import closing

import pytest
from ledgers import make_doubt, run_sql
from servers import ServerThread
from support import indoubt

from indoubt import Denied, Ledger, StoreError
from indoubt.server.app import ROUTES
from indoubt.server.tokens import digest_of

ROLES = {"p": "ping", "w": "worker", "s": "scheduler", "r": "reader", "a": "admin"}
KEY = {"job": "mine", "key": "k"}
# Written out, so that a route that gains a role fails here.
ACCESS = {
    "GET /ping/TOKEN": ("p", None),
    "HEAD /ping/TOKEN": ("p", None),
    "POST /ping/TOKEN": ("p", None),
    "POST /v1/receipts": ("wa", {"job": "mine", "verdict": "OK"}),
    "GET /v1/receipts?job=mine": ("wsra", None),
    "POST /v1/schedules": ("sa", {"jobs": {"mine": {"every": "1h"}}}),
    "POST /v1/acknowledgements": ("a", {"job": "mine"}),
    "GET /v1/jobs": ("wsra", None),
    "GET /v1/audit": ("ra", None),
    "POST /v1/effects/start": ("wa", KEY | {"token": "t", "payload": {}}),
    "POST /v1/effects/renew": ("wa", KEY | {"token": "t"}),
    "POST /v1/effects/withdraw": ("wa", KEY | {"token": "t"}),
    "POST /v1/effects/finish": ("wa", KEY | {"token": "t", "attempt": 1, "outcome": "IN_DOUBT"}),
    "POST /v1/effects/reconcile": ("wa", KEY | {"digest": "", "attempts": 1, "asked": 0, "answer": "FAILED"}),
    "POST /v1/effects/resolve": ("a", KEY | {"committed": True}),
    "POST /v1/effects/prune": ("a", {"older_than": 5}),
    "POST /v1/queue/begin": ("wa", {"job": "mine", "key": "new", "payload": 1}),
    "POST /v1/queue/commit": ("wa", {"request": "REQUEST"}),
    "POST /v1/queue/lookup": ("wa", KEY),
    "POST /v1/queue/claim": ("wa", {}),
    "POST /v1/queue/acknowledge": ("wa", {"id": "MESSAGE", "number": 1}),
    "POST /v1/queue/redeliver": ("wa", {"id": "MESSAGE"}),
    "GET /v1/queue/dead": ("wra", None),
    "POST /v1/grants/issue": ("wa", {"id": "c", "job": "mine", "subject": "x", "actions": ["a"], "parent": "none"}),
    "POST /v1/grants/find": ("wa", {"id": "none"}),
    "POST /v1/grants/revoke": ("a", {"job": "other"}),
    "GET /v1/whoami": ("wsra", None),
    "GET /v1/effects?job=mine": ("wra", None),
    "GET /v1/log?job=mine&key=k": ("wra", None),
    "GET /v1/grants": ("ra", None),
    "GET /v1/ledger/audit": ("ra", None),
    "GET /": ("ra", None),
    "GET /job?job=mine": ("ra", None),
    "GET /effect?job=mine&key=k": ("ra", None),
    "POST /acknowledge": ("a", {"job": "mine", "shown_at": 0, "acknowledgements": 1}),
    "POST /resolve": ("a", {"job": "mine", "key": "other", "attempts": 1, "outcome": "committed"}),
    "POST /sign-in": ("ra", {"token": "TOKEN"}),
    "POST /sign-out": ("ra", {}),
    "GET /metrics": ("ra", None),
    "GET /openapi.json": ("wsra", None),
}


def test_the_table_has_every_route():
    declared = {f"{method} {route.path}" for route in ROUTES for method in route.methods}
    assert {line.partition("?")[0].replace("TOKEN", "{rest:path}") for line in ACCESS} == declared


@pytest.mark.parametrize("role", [*ROLES, "none", "unknown", "revoked"])
def test_every_route_with_every_role(tmp_path, role):
    with closing(ServerThread(str(tmp_path / "effects.db"))) as server:
        ledger, admin = server.service.ledger, server.token("admin")
        make_doubt(ledger)
        make_doubt(ledger, "other")
        begun = ledger.begin("queued", 1, job="mine")
        names = {"REQUEST": begun.request, "MESSAGE": ledger.commit(begun).receipt.id}
        server.ask(admin, "POST /v1/receipts", json={"job": "mine", "verdict": "OK"})
        if role in ("w", "revoked"):
            token = server.token("worker", "mine", queues=["default"])
            assert server.ask(token, "POST /v1/queue/lookup", json=KEY).status_code == 200
        elif role == "p":
            token = server.token("ping", "mine")
        else:
            token = server.token(ROLES[role]) if role in ROLES else {"none": "", "unknown": "idt_0"}[role]
        signature = re.findall(r'"signature" value="(\w+)', server.ask(token, "GET /").text)[:1]
        if role == "revoked":
            assert indoubt("token", "revoke", digest_of(token)[:12], "--db", server.location).returncode == 0
        for line, (allowed, given) in ACCESS.items():
            body = given and {name: (names | {"TOKEN": token}).get(str(value), value) for name, value in given.items()}
            is_signed = body is not None and "sign-in" not in line
            options = (
                {"json": body} if "/v1/" in line else {"data": body | {"signature": signature} if is_signed else body}
            )
            before = run_sql(server.location, "SELECT sum(version) FROM indoubt_documents")
            status = server.ask(token, line.replace("TOKEN", token), **options).status_code
            if role in ROLES and role in allowed:
                assert status in (200, 303), line
            else:
                assert status == (403 if role in ROLES else 401), line
                assert run_sql(server.location, "SELECT sum(version) FROM indoubt_documents") == before, line
        assert server.ask(token, "GET /health").text == "OK"


def test_only_a_hash_of_a_token_is_stored_and_revoking_stops_a_busy_client(server):
    made = indoubt("token", "create", "bot", "--role", "worker", "--job", "default", "--db", server.location)
    token, calls = made.stdout.strip(), []
    assert token[4:] not in str(run_sql(server.location, "SELECT * FROM indoubt_documents"))
    effect = Ledger(server.url, token=token).effect(key="{key}")(lambda key: calls.append(key))
    effect("before")
    identifier = indoubt("token", "list", "--db", server.location).stdout.splitlines()[1].split()[0]
    indoubt("token", "revoke", identifier, "--db", server.location)
    with pytest.raises(StoreError, match="revoked"):
        effect("after")
    assert calls == ["before"]


def test_a_token_that_has_been_in_a_url_can_only_ping(server):
    pinging, working = server.token("worker", "mine"), server.token("worker", "mine")
    start = KEY | {"token": "t", "payload": 1}
    assert server.ask(None, f"GET /ping/{pinging}").status_code == 200
    assert server.ask(working, "POST /v1/effects/start", json=start).status_code == 200
    refusals = server.ask(pinging, "POST /v1/effects/start", json=start), server.ask(None, f"GET /ping/{working}")
    assert [(each.status_code, "token create" in each.text) for each in refusals] == [(403, True)] * 2
    assert server.ask(None, f"GET /ping/{pinging}").status_code == 200


def test_a_worker_cannot_move_its_own_due(server):
    worker, reader = server.token("worker", "*"), server.token("reader")
    server.ask(server.token("scheduler"), "POST /v1/schedules", json={"jobs": {"mine": {"every": "1h"}}})
    assert server.ask(worker, "POST /v1/schedules", json={"jobs": {"mine": {"every": "9d"}}}).status_code == 403
    now = server.service.receipt_store.now()
    seal = {"version": 1, "seq": 1, "received": now + 10**6, "previous": ""}
    for claim in ({"period": "9d"}, {"next_due": now + 10**6}, {"at": now + 10**6}, {"seal": seal}):
        assert server.ask(worker, "POST /v1/receipts", json={"job": "mine", "verdict": "OK"} | claim).is_success
        assert (
            server.ask(reader, "GET /v1/audit").json()["jobs"][0]["next_due"]
            < server.service.receipt_store.now() + 3600
        )
    assert server.ask(None, f"GET /ping/{server.token('ping', '*')}/indoubt-audit").status_code == 403


def test_a_worker_cannot_reach_another_job(server):
    ledger, worker = server.service.ledger, server.token("worker", "mine")
    make_doubt(ledger, job="theirs")
    grant, begun = ledger.grant(subject="x", job="third", actions=["a"]), ledger.begin("q", 1, job="theirs")
    server.ask(None, f"POST /ping/{server.token('worker', 'theirs')}", content="their secret")
    for line, (allowed, body) in ACCESS.items():
        if "w" in allowed and "mine" in line + str(body):
            refused = server.ask(worker, line.replace("mine", "theirs"), json=body and body | {"job": "theirs"})
            assert refused.status_code == 403, line
    for line in ("GET /v1/effects", "GET /v1/log", f"GET /ping/{server.token('ping', 'mine')}/theirs/0"):
        assert server.ask(worker, line).status_code == 403, line
    assert server.ask(worker, "GET /v1/log?job=mine").status_code == 400
    assert server.ask(worker, "GET /v1/effects?job=mine&after_job=a&after_key=a").json() == []
    assert server.ask(worker, "POST /v1/queue/commit", json={"request": begun.request}).status_code == 403
    assert server.ask(worker, "POST /v1/queue/claim", json={}).status_code == 403
    assert server.ask(worker, "POST /v1/grants/find", json={"id": grant.id}).json() is None
    assert server.ask(worker, "GET /v1/jobs").json()["dossiers"] == {}


def test_a_worker_cannot_act_as_another_subject(server):
    lead, other = (Ledger(server.url, job="mine", token=server.token("worker", "mine", subject=s)) for s in "AB")
    admin = Ledger(server.url, job="mine", token=server.token("admin"))
    grant = admin.grant(subject="A", actions=["*"], delegations=1)
    assert grant.issuer == "admin"
    for claimed in ({"grant": grant}, {"grant": grant.id}):
        with pytest.raises(Denied) as denial, other.scope(**claimed):
            other.effect(key="k")(lambda: 1)()
        assert denial.value.reason == "SUBJECT_MISMATCH"
    with lead.scope(grant=grant):
        assert other.commit(lead.begin("q", 1)).reason == "SUBJECT_MISMATCH"
        make_doubt(lead)
    for attempt in (
        lambda: other.grant(subject="B", actions=["*"]),
        lambda: other.grant(subject="B", parent=grant),
        lambda: other.grant(subject="B", parent=grant, issuer="A"),
        lambda: other.revoke(grant),
        lambda: other.resolve("k", committed=False),
        lambda: other.find("k"),
    ):
        with pytest.raises(Denied):
            attempt()
    token = server.token("worker", "mine", subject="B")
    for step in ("finish", "reconcile"):
        assert (
            server.ask(token, f"POST /v1/effects/{step}", json=ACCESS[f"POST /v1/effects/{step}"][1]).status_code == 403
        )
    with other.scope(grant=(delegated := lead.grant(subject="B", parent=grant))):
        assert other.effect(key="own")(lambda: 7)() == 7
        lead.revoke(delegated)
        with pytest.raises(Denied, match="REVOKED"):
            other.effect(key="next")(lambda: 8)()
    assert [entry.subject for entry in admin.log("own")] == ["B", None]


def test_a_running_attempt_can_be_finished_only_by_its_owner(server):
    first, second = (server.token("worker", "mine", subject=name) for name in "AB")
    started = server.ask(first, "POST /v1/effects/start", json=KEY | {"token": "t", "payload": 1}).json()
    finish = KEY | {"attempt": 1, "outcome": "COMMITTED", "result": {"id": 5}}
    for guess in ("t", started["record"]["running"]["token"]):
        assert server.ask(second, "POST /v1/effects/finish", json=finish | {"token": guess}).status_code == 403
    assert server.ask(first, "POST /v1/effects/finish", json=finish | {"token": "t"}).json() is True
    again = server.ask(second, "POST /v1/effects/start", json=KEY | {"token": "u", "payload": 1}).json()
    assert (again["status"], again["record"]["result"]) == ("REPLAY", '{"id":5}')
