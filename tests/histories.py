"""Short histories, written out in full."""

from indoubt.history.events import Commit, FaultFired, HttpRequest, RunEnd, WorkerStart
from indoubt.history.record import EffectTerms, Expected, History, Terms
from indoubt.history.schedule import Fault, Schedule


def write(order="A-17", effect="refund", **more):
    return HttpRequest("shop", f"POST /{effect}s", "write", [effect], {"order": order}, **more)


def lookup(order="A-17", **more):
    return HttpRequest("shop", "GET /refunds", "lookup", ["refund"], {"order": order}, **more)


def fault(target, kind="reset", phase="after"):
    return FaultFired(0, target, kind, phase)


def start():
    return WorkerStart(pid=100)


def history(*events, expect=("A-17",), deadline=None, effects=None, ending="exit", **refund):
    """The first event given has seq 2, after the first worker's start. Times run on from the last one set."""
    events = [start(), *events, RunEnd(ending)]
    worker, clock, faults = 0, 0.0, []
    for seq, event in enumerate(events, 1):
        worker += isinstance(event, WorkerStart)
        clock = max(clock, event.time)
        event.seq, event.time, event.actor = seq, clock, "shop" if isinstance(event, Commit) else f"worker-{worker}"
        if isinstance(event, FaultFired):
            event.fault_id = len(faults)
            faults.append(Fault(event="http.request", ordinal=1, kind=event.kind, phase=event.phase))
    terms = Terms(
        effects={"refund": EffectTerms(identity=["order"], **refund), **(effects or {})},
        expected=[Expected("refund", {"order": order}) for order in expect],
        deadline=deadline,
    )
    return History(contract=terms, schedule=Schedule("test", faults), events=events)
