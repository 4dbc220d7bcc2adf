"""Short histories, written out in full."""

from copy import copy

from indoubt.checker import grade
from indoubt.history.events import (
    Commit,
    FaultFired,
    HttpReply,
    HttpRequest,
    LedgerEntry,
    LedgerTables,
    RunEnd,
    ToolCall,
    WorkerExit,
    WorkerKill,
    WorkerStart,
)
from indoubt.history.ledger import Entry
from indoubt.history.record import EffectTerms, Expected, History, Terms
from indoubt.history.report import Violation
from indoubt.history.schedule import Fault, Schedule


def write(order="A-17", effect="refund", **more):
    return HttpRequest("shop", f"POST /{effect}s", "write", [effect], {"order": order}, **more)


def lookup(order="A-17", **more):
    return HttpRequest("shop", "GET /refunds", "lookup", ["refund"], {"order": order}, **more)


def tool(name="search", digest="d", **more):
    return ToolCall("tools", name, "read", digest=digest, **more)


def fault(target=-1, kind="reset", phase="after"):
    return FaultFired(0, target, kind, phase)


def start(pid=100, **more):
    return WorkerStart(pid=pid, **more)


def restart(pid=101, **more):
    return [WorkerKill(9), start(pid, **more)]


def landed(id_="r1", *args, **more):
    """A write that is committed, and gets no reply."""
    return [write(*args, **more), Commit(-1, id_)]


def done(id_="r1", *args, **more):
    return [*landed(id_, *args, **more), HttpReply(-2, 201, [id_])]


def entry(step, status, job="A", key="k", time=0, **facts):
    return Entry(time=time, step=step, status=status, job=job, key=key, **facts)


def logged(*args, **facts):
    return LedgerEntry(0, entry(*args, **facts))


def history(
    *events, expect=("A-17",), deadline=None, effects=None, ending="exit", jobs=(), workflow=None, first=None, **refund
):
    """The first event given has seq 2, after the first worker's start. Times run on from the last one set.

    A negative `request` or `target` counts back from its event. A worker that still runs at the end exits 1.
    An event with no actor is the newest worker's.
    """
    events = [first or start(), *map(copy, events)]
    if not isinstance(events[-1], WorkerExit | WorkerKill | LedgerTables):
        events.append(WorkerExit(1))
    events.append(RunEnd(ending))
    worker, clock, faults = 0, 0.0, []
    for seq, event in enumerate(events, 1):
        worker += isinstance(event, WorkerStart) and not event.is_subgraph
        clock = max(clock, event.time)
        event.seq, event.time = seq, clock
        event.actor = event.actor or ("shop" if isinstance(event, Commit) else f"worker-{worker}")
        for name in ("request", "target"):
            if isinstance(back := getattr(event, name, None), int) and back < 0:
                setattr(event, name, seq + back)
        if isinstance(event, LedgerEntry | LedgerTables):
            event.actor = "ledger"
        if isinstance(event, LedgerEntry):
            event.position = event.position or seq
        if isinstance(event, FaultFired):
            event.fault_id = len(faults)
            faults.append(Fault(event="http.request", ordinal=1, kind=event.kind, phase=event.phase))
    terms = Terms(
        effects={"refund": EffectTerms(**{"identity": ["order"], **refund}), **(effects or {})},
        expected=[each if isinstance(each, Expected) else Expected("refund", {"order": each}) for each in expect],
        deadline=deadline,
        jobs=list(jobs),
        workflow=workflow,
    )
    return History(contract=terms, schedule=Schedule("test", faults), events=events)


def violations(*events, **terms):
    graded = grade(history(*events, **terms))
    assert not any("damaged" in reason for reason in graded.reasons), graded.reasons
    return graded.violations


def broken(code, message, seq, **more):
    return Violation(code=code, message=message, seq=seq, **more)
