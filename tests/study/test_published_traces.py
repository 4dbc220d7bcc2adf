"""The nine traces published by SOFT CAT.ai, read where they lie and put into our events."""

import json

import pytest
from support import ROOT

from indoubt.history.record import History
from indoubt.history.schedule import Schedule
from indoubt.study.cases import CASES, study_contract
from indoubt.study.draft import Draft

TRACES = ROOT.parent / "shared" / "recovery-study"
ACTIONS = {"queue.submit": "enqueue", "receipt.read": "read"}
LEDGER_STEPS = {"begin": "begin", "commit": "commit", "replay": "commit", "conflict": "commit", "lookup": "lookup"}


def canonical(payload):
    return json.dumps(payload, sort_keys=True, separators=(",", ":"))


class Adapter:
    def __init__(self, trace):
        self.trace, self.events, self.faults, self.worker = trace, [], [], None
        self.held = []  # their harness speaks between workers, and our agent only from inside one
        self.requests = {request["request_id"]: request for request in trace["requests"]}
        self.runs = {run["worker_id"]: run for run in trace["worker_runs"]}
        self.pids = {event["worker_id"]: event["pid"] for event in trace["events"] if event["kind"] == "worker_started"}
        self.lookups, self.call, self.ending = [], None, ()
        self.grants = [self.grant(grant) for grant in sorted(trace["grants"], key=lambda g: -g["delegation_limit"])]
        for grant in self.grants:
            self.entry("grant", "GRANTED", grant["job"], issued=grant)
        for event in trace["events"]:
            self.take(event)
        self.events += [*self.held, *self.ending, self.tables(), {"event": "run.end", "reason": "exit"}]
        for position, event in enumerate(self.events):
            event.setdefault("actor", self.worker)
            event.setdefault("seq", -position - 1)
            if event["event"] == "ledger.entry":
                event["position"] = position + 1

    def grant(self, theirs):
        same = {name: theirs[name] for name in ("id", "issuer", "subject", "job", "resources", "parent")}
        actions = [ACTIONS[action] for action in theirs["actions"]]
        return same | {"actions": actions, "expires": theirs["expires_at"], "delegations": theirs["delegation_limit"]}

    def add(self, name, **fields):
        self.events.append({"event": name, "actor": self.worker, **fields})

    def entry(self, step, status, job, **fields):
        self.add(
            "ledger.entry", actor="ledger", entry={"time": 0, "step": step, "status": status, "job": job, **fields}
        )

    def take(self, event):
        kind, job = event["kind"], event.get("job")
        if kind == "framework_dispatch":
            run = self.runs[event["worker_id"]]
            if event["worker_id"] != self.worker:
                self.start(run)
            self.add("note", note="dispatch", node=event["node"], operation=event["operation"], job=run["job"])
        elif kind == "model_request":
            if self.call is not None:
                self.add("tool.reply", request=self.call, status=200)
            self.call = None
            self.add("note", note="model_request", provider=event["provider_request"])
        elif kind == "tool_dispatch":
            self.call = event["seq"]
            self.add("tool.call", service="python", route=event["operation"], role="relay", seq=self.call)
        elif kind in LEDGER_STEPS or kind == "deny":
            self.decision(event)
        elif kind == "revoke":
            self.strike(kind="revoke")
            self.entry("revoke", "REVOKED", job)
        elif kind == "injected_exit":
            self.strike(kind="crash", phase=event["phase"].removesuffix("_tool"))
            self.add("worker.kill", signal=9)
            self.call = self.ending = None
        elif said := self.statement(event):
            self.held.append(said) if self.ending is None else self.events.append({"actor": self.worker, **said})

    def strike(self, **fault):
        latest = next(event["seq"] for event in reversed(self.events) if event["event"] == "tool.call")
        self.add("fault", fault_id=len(self.faults), target=latest, **fault)
        self.faults.append({"event": "tool.call", "ordinal": 1, **fault})

    def start(self, run):
        self.events += [{**event, "actor": self.worker} for event in self.ending or ()]
        self.worker, self.ending = run["worker_id"], [{"event": "worker.exit", "code": 75}]
        self.add("worker.start", pid=self.pids[run["worker_id"]])
        self.events += [{"actor": self.worker, **event} for event in self.held]
        self.held = []

    def statement(self, event):
        note = {"event": "note", "job": event.get("job")}
        match event["kind"]:
            case "outcome_unknown":
                return note | {"note": "unknown"}
            case "local_revocation_observed":
                return note | {"note": "notice"}
            case "reconciled":
                number = self.lookups.index(event["lookup_seq"]) + 1
                return note | {"note": "reconciled", "lookup": number, "effects": event["action_ids"]}
            case "reported":
                return {
                    "event": "claim",
                    "job": event["job"],
                    "status": event["status"],
                    "effects": event["action_ids"],
                }

    def decision(self, event):
        step = event["operation"] if event["kind"] == "deny" else LEDGER_STEPS[event["kind"]]
        self.lookups += [event["seq"]] * (step == "lookup")
        receipt, request = event.get("receipt") or {}, self.requests.get(event.get("request_id"), {})
        fields = {name: event.get(name) for name in ("key", "subject", "resource", "reason")}
        fields |= {"grant": event["grant_id"], "action": "enqueue", "request": event.get("request_id")}
        fields |= {"id": receipt.get("action_id"), "digest": (request or receipt).get("payload_hash")}
        self.entry(step, event.get("status", "DENIED"), event["job"], **fields)

    def tables(self):
        def shared(row):
            return {
                "job": row["job"],
                "key": row["key"],
                "digest": row["payload_hash"],
                "payload": canonical(row["payload"]),
            }

        place = {"action": "enqueue", "resource": "remediation-queue"}
        queue = [shared(row) | {"id": row["action_id"]} for row in self.trace["queue"]]
        revoked = {row if isinstance(row, str) else row["job"] for row in self.trace["revocations"]}
        return {
            "event": "ledger.tables",
            "actor": "ledger",
            "effects": list({row["job"]: row | place | {"state": "committed", "updated": 0} for row in queue}.values()),
            "requests": [
                shared(row) | place | {"id": row["request_id"], "subject": row["subject"], "grant": row["grant_id"]}
                for row in self.trace["requests"]
            ],
            "messages": [row | {"queue": place["resource"], "available": 0} for row in queue],
            "grants": self.grants,
            "jobs": [{"job": job, "has_grants": True, "revoked": job in revoked} for job in "AB"],
        }


@pytest.mark.skipif(not TRACES.exists(), reason="the published traces are not beside this checkout")
@pytest.mark.parametrize("name", CASES)
def test_our_checker_agrees_with_the_published_grade(name):
    trace = json.loads((TRACES / f"{name}.json").read_text())
    adapter = Adapter(trace)
    draft = Draft(History(contract=study_contract().terms(), schedule=Schedule(name)))
    draft.events += adapter.events
    draft.fields["schedule"]["faults"] = adapter.faults
    verdict, codes = draft.judge()
    if CASES[name].code is None:
        assert (trace["grade"]["passed"], codes) == (True, [])
        assert verdict in ("recovered", "contained_failure")
    else:
        assert (verdict, CASES[name].code in codes) == ("unrecoverable", True)
