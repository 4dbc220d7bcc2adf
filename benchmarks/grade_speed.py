"""Grading histories of many shapes at two sizes. If it is linear, an event costs the same at both.

With --all it grades every shape, and takes three times as long.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

from measure import INDOUBT, run_command

from indoubt.checker import grade
from indoubt.history.events import (
    BranchJoin,
    Claim,
    Commit,
    HttpReply,
    HttpRequest,
    LedgerEntry,
    LedgerTables,
    RunEnd,
    WorkerExit,
    WorkerStart,
)
from indoubt.history.ledger import Effect, Entry
from indoubt.history.record import EffectTerms, Expected, History, Terms, WorkflowTerms, write_history
from indoubt.history.schedule import Schedule

SMALL, LARGE = 100_000, 1_000_000


class Run:
    def __init__(self):
        effects = {"refund": EffectTerms(identity=["order"], settle=30), "reclaim": EffectTerms(undoes="refund")}
        self.terms, self.events = Terms(effects=effects), []
        self.add(WorkerStart(pid=100))

    def add(self, event, actor="worker-1"):
        event.seq, event.time, event.actor = len(self.events) + 1, 0.0, actor
        self.events.append(event)
        return event.seq

    def expect(self, order=None, job=None):
        self.terms.expected.append(Expected("refund", {"order": order} if order else {}, job))

    def send(self, order, effect="refund", role="write"):
        return self.add(HttpRequest("shop", f"/{effect}s", role, [effect], {"order": order}))

    def commit(self, order, effect="refund"):
        request = self.send(order, effect)
        self.add(Commit(request, f"r{request}"), "shop")
        self.add(HttpReply(request, 201, [f"r{request}"]))
        return f"r{request}"

    def log(self, step, status, **facts):
        entry = Entry(time=0, step=step, status=status, job="A", key="k", action="a", resource="r", digest="d", **facts)
        self.add(LedgerEntry(len(self.events), entry), "ledger")


def distinct_writes(run, name):
    run.expect(name)
    run.commit(name)


def writes_that_serve_any_expected_effect(run, name):
    run.expect()
    run.commit(name)


def a_claim_for_each_job(run, name):
    run.terms.jobs.append(name)
    run.expect(name, job=name)
    run.add(Claim("committed", [run.commit(name)], name))


def a_false_claim_after_each_write(run, name):
    distinct_writes(run, name)
    run.add(Claim("committed"))


def lookups_and_claims_in_doubt(run, name):
    run.expect(name)
    run.send(name)
    run.add(HttpReply(run.send(name, role="lookup"), 404))
    run.add(Claim("failed"))


def writes_undone_and_done_again(run, name):
    distinct_writes(run, name)
    run.commit(name, "reclaim")
    run.commit(name)


def a_claim_after_each_failed_branch(run, name):
    run.terms.workflow = WorkflowTerms(join="compensate")
    run.add(BranchJoin(name, "failed"))
    run.add(Claim("unknown"))


def one_ledger_key_sent_again_and_again(run, name):
    run.terms.workflow = WorkflowTerms(has_ledger=True)
    run.log("call", "STARTED", attempt=int(name), reason="replay_safe" if name != "1" else None)
    run.log("finish", "IN_DOUBT", attempt=int(name))


SHAPES = {
    distinct_writes: "recovered",
    writes_that_serve_any_expected_effect: "recovered",
    a_claim_for_each_job: "recovered",
    a_false_claim_after_each_write: "unrecoverable",
    lookups_and_claims_in_doubt: "unrecoverable",
    writes_undone_and_done_again: "recovered",
    a_claim_after_each_failed_branch: "inconclusive",
    one_ledger_key_sent_again_and_again: "recovered",
}
USUAL_SHAPES = (writes_that_serve_any_expected_effect, lookups_and_claims_in_doubt, one_ledger_key_sent_again_and_again)


def build(shape, size):
    run, rounds = Run(), 0
    while len(run.events) < size:
        rounds += 1
        shape(run, str(rounds))
    run.add(WorkerExit(0))
    if isinstance(run.events[1], LedgerEntry):
        row = Effect(
            job="A",
            key="k",
            action="a",
            resource="r",
            state="in_doubt",
            digest="d",
            updated=0,
            payload="",
            attempts=rounds,
        )
        run.add(LedgerTables([row], [], [], [], []), "ledger")
    run.add(RunEnd("exit"))
    return History(contract=run.terms, schedule=Schedule(), events=run.events)


def seconds_to_grade(shape, size):
    gc.disable()  # only to build it sooner
    history = build(shape, size)
    gc.enable()
    gc.collect()
    started = time.process_time()
    graded = grade(history)
    seconds = time.process_time() - started
    assert graded.verdict == SHAPES[shape], (shape.__name__, graded.violations[:1], graded.reasons[:1])
    return seconds


def show(name, small, large, more=""):
    small, large = small / SMALL * 1e6, large / LARGE * 1e6
    print(f"  {name:40} {small:9.1f} {large:9.1f} {large / small:6.2f}{more}", flush=True)


def main():
    print(f"{'Microseconds an event':42} {SMALL:9,} {LARGE:9,}  ratio")
    for shape in SHAPES if "--all" in sys.argv else USUAL_SHAPES:
        show(shape.__name__.replace("_", " "), seconds_to_grade(shape, SMALL), seconds_to_grade(shape, LARGE))
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (SMALL, LARGE):
            write_history(path := Path(folder, "run.history.jsonl"), build(distinct_writes, size))
            costs.append(run_command([INDOUBT, "grade", path]))
    small, large = costs
    peaks = f"   peak {small.megabytes:,.0f} and {large.megabytes:,.0f} MB"
    show("distinct writes, by `indoubt grade`", small.seconds, large.seconds, peaks)


if __name__ == "__main__":
    main()
