"""The engine, with no process and no socket: inputs go in, and commands and events come out."""

from collections import deque
from typing import get_args

import pytest
from histories import lookup, write
from hypothesis import given
from hypothesis import strategies as st

from indoubt.checker.integrity import find_damage
from indoubt.history.events import Claim, Commit, FaultKind, FileWrite, HttpReply, RunEnd, WorkerExit, WorkerTrigger
from indoubt.history.record import History, Terms
from indoubt.history.schedule import Fault, Schedule
from indoubt.tester.boundaries.files.boundary import FILE_WRITE
from indoubt.tester.boundaries.http.stand_in import HTTP_REQUEST
from indoubt.tester.engine import commands as do
from indoubt.tester.engine import inputs as on
from indoubt.tester.engine.calls import Answer, Call
from indoubt.tester.engine.engine import Engine
from indoubt.tester.engine.journal import Journal
from indoubt.tester.engine.workers import RestartRules
from indoubt.tester.faults import CATALOG


def at(kind, phase=None, ordinal=1, event="http.request", **more):
    return Fault(event=event, ordinal=ordinal, kind=kind, phase=phase, **more)


class Driver:
    def __init__(self, *faults, **rules):
        self.time = 0.0
        self.schedule = Schedule("test", list(faults))
        self.journal = Journal(lambda: self.time)
        self.engine = Engine(self.schedule, RestartRules(**rules), self.journal)
        self.handle = self.engine.handle

    @property
    def events(self):
        return [f"{event.actor} {event.name}" for event in self.journal.events]

    def start(self):
        *_, order = self.handle(on.ReadyToStart())
        return self.handle(on.WorkerStarted(order.worker, 100, order.pause))

    def send(self, call=None, **terms):
        self.call = call or Call(HTTP_REQUEST, write(), "shop", **terms)
        return self.handle(on.CallArrived(self.engine.workers.current, self.call))

    def perform(self, call=None, status=201):
        call = call or self.call
        shows = []
        if call.commits and status < 300:
            shows = [self.journal.record(Commit(call.event.seq, f"r{call.event.seq}"), "shop").id]
        return self.handle(on.CallPerformed(call, Answer("body", HttpReply(call.event.seq, status, shows))))

    def end(self, code=0, error=None):
        return self.handle(on.WorkerEnded(self.engine.workers.current, WorkerExit(code, error)))


def started(*faults, **rules):
    driver = Driver(*faults, **rules)
    assert driver.start() == []
    return driver


def test_every_kind_of_fault_has_one_entry():
    assert sorted(CATALOG) == sorted(get_args(FaultKind))


def test_a_call_without_a_fault_is_performed_and_then_answered():
    run = started()
    assert run.send() == [do.Perform(run.call)]
    assert run.perform() == [do.Deliver(run.call)]
    assert run.end() == [do.EndRun(RunEnd("exit"))]
    assert run.events[1:] == ["worker-1 http.request", "shop effect.commit", "shop http.reply", "worker-1 worker.exit"]


def test_a_crash_after_the_write_records_no_reply_and_starts_another_worker():
    run = started(at("crash", "after"), seconds=1.0)
    assert run.send() == [do.Perform(run.call)]
    assert run.perform() == [do.KillWorker("worker-1")]
    assert run.send() == [do.Render(run.call, "disconnect")]
    assert run.end(-9) == [do.NeedWorker()]
    assert run.handle(on.ReadyToStart()) == [do.StartWorker("worker-2", 1.0)]
    assert run.events[2:] == ["shop effect.commit", "injector fault", "worker-1 worker.kill"]


def test_a_fault_before_the_write_performs_nothing():
    run = started(fault := at("error", "before", status=429))
    assert run.send() == [do.Render(run.call, "error", fault)]


def test_a_fault_that_cannot_be_what_it_says_never_fires():
    run = started(at("crash", "after"), at("stale_read", ordinal=2))
    assert run.send(Call(HTTP_REQUEST, lookup(), "shop")) == [do.Perform(run.call)]
    assert run.perform(status=200) == [do.Deliver(run.call)]
    assert run.send() == [do.Perform(run.call)]
    assert "injector fault" not in run.events


def test_garbage_never_takes_the_place_of_a_refusal():
    run = started(at("invalid_output"))
    run.send()
    assert run.perform(status=422) == [do.Deliver(run.call)]


def test_a_late_write_lands_after_the_next_one_and_before_its_reply():
    run = started(fault := at("late_commit"))
    assert run.send() == [do.Render(run.call, "silence", fault)]
    late = run.call
    run.handle(on.CallerLeft(late))
    run.send()
    assert run.perform() == [do.Perform(late)]
    assert run.perform(late) == [do.Deliver(run.call)]
    assert run.events[-5:] == [
        *("worker-1 connection.end", "worker-1 http.request"),
        *("shop effect.commit", "shop effect.commit", "shop http.reply"),
    ]


@pytest.mark.parametrize(("settle", "given"), [(30, on.TimePassed()), (None, on.Finishing())])
def test_a_late_write_lands_when_it_must(settle, given):
    run = started(at("late_commit"))
    run.send(settle=settle)
    run.time = 29.9
    assert (run.handle(on.TimePassed()), run.engine.next_settling()) == ([], settle)
    run.time = 30
    assert run.handle(given) == [do.Perform(run.call)]
    assert run.perform() == []


def test_a_dead_workers_connection_is_no_caller_giving_up():
    run = started(at("timeout", "before"))
    run.send()
    run.handle(on.WorkerGone("worker-1"))
    run.handle(on.CallerLeft(run.call))
    assert run.events[-1] == "injector fault"


def test_an_outage_lasts_for_its_span_and_exhaustion_kills_on_the_last_attempt():
    run = started(fault := at("outage", span=2), last := at("exhaustion", ordinal=4))
    for _ in range(2):
        assert run.send() == [do.Render(run.call, "error", fault)]
    assert run.send() == [do.Perform(run.call)]
    assert run.send(max_attempts=2) == [do.Render(run.call, "error", last)]
    assert run.send(max_attempts=2) == [do.KillWorker("worker-1")]


@pytest.mark.parametrize(("phase", "resumes_with"), [("before", do.Perform), ("after", do.Deliver)])
def test_a_paused_worker_waits_until_its_replacement_has_ended(phase, resumes_with):
    run = started(at("pause", phase))
    ordered = run.send()
    held = run.call
    assert (ordered if phase == "before" else run.perform()) == []
    assert run.handle(on.AtRest()) == [do.PauseWorker("worker-1"), do.NeedWorker()]
    assert run.handle(on.WorkerSaid("worker-1", Claim("unknown"))) == []
    run.start()
    assert {name: each.state for name, each in run.engine.workers.by_name.items()} == {
        "worker-1": "paused",
        "worker-2": "running",
    }
    assert run.end() == [do.WakeWorker("worker-1"), resumes_with(held)]
    assert run.events.index("worker-1 claim") > run.events.index("worker-1 worker.wake")


def overlapping(*faults, **rules):
    """The first worker is held at its write, and the second has started."""
    run = Driver(at("overlap"), *faults, **rules)
    run.start()
    run.handle(on.WorkerSaid("worker-1", WorkerTrigger()))
    assert run.send() == []
    run.held = run.call
    assert run.handle(on.AtRest()) == [do.NeedWorker()]
    assert run.handle(on.ReadyToStart()) == [do.StartWorker("worker-2", 0.0, 0, "worker-1")]
    run.handle(on.WorkerStarted("worker-2", 101))
    return run


def test_a_second_overlap_switches_back_and_starts_no_third_copy():
    run = overlapping(at("overlap", ordinal=2))
    assert run.send() == []
    assert run.handle(on.AtRest()) == [do.Perform(run.held)]
    assert run.end() == [do.Perform(run.call)]
    assert run.end() == [do.EndRun(RunEnd("exit"))]


def test_a_copy_that_waits_gives_its_turn_back_and_its_calls_then_wait():
    run = overlapping()
    assert run.handle(on.WorkerWaits()) == [do.Perform(run.held)]
    assert not run.engine.workers.is_other_ready
    assert run.handle(on.CallArrived("worker-2", Call(HTTP_REQUEST, write(), "shop"))) == []
    assert (run.engine.workers.is_other_ready, run.engine.workers.patience().seconds) == (True, 0)


@pytest.mark.parametrize(("codes", "step"), [((0, 0), 1), ((1, 0), 0), ((0, 1), 0)])
def test_what_follows_two_copies_waits_for_both_and_costs_no_restart(codes, step):
    run = overlapping(steps=2, restarts=1)
    assert run.end(codes[0]) == [do.Perform(run.held)]
    assert run.end(codes[1]) == [do.NeedWorker()]
    assert run.handle(on.ReadyToStart()) == [do.StartWorker("worker-3", 0.0, step)]


def test_a_kill_takes_both_of_a_servers_requests_and_a_starting_server_has_no_copy():
    run = overlapping(at("crash", "before", 2), is_server=True)
    assert run.send() == [do.KillWorker("worker-2")]
    assert run.end(-9) == [do.KillWorker("worker-1")]
    starting = started(at("overlap"), is_server=True)
    assert starting.send() == [do.Perform(starting.call)]


def test_a_kill_at_a_file_waits_until_the_other_threads_are_at_rest():
    run = started(at("crash", "before", event="file.write"))
    assert run.send(Call(FILE_WRITE, FileWrite("state.json", "write"), "files")) == []
    assert (run.send(), run.engine.awaits_rest) == ([do.Perform(run.call)], True)
    assert run.handle(on.AtRest()) == [do.KillWorker("worker-1")]


def test_after_sigterm_the_reply_waits_for_the_handler_and_exit_0_is_followed_by_a_restart():
    run = started(at("sigterm"))
    run.send()
    assert run.perform() == [do.SendSigterm("worker-1"), do.SetTimer("worker-1", 10)]
    assert run.handle(on.AtRest()) == [do.Deliver(run.call)]
    assert run.end(0) == [do.NeedWorker()]


def test_a_restart_that_is_told_409_is_not_counted():
    run = started(fault := at("slow_write"), restarts=1)
    run.send(slow := Call(HTTP_REQUEST, write(key=1), "shop"))
    run.end(1)
    run.start()
    assert run.send(Call(HTTP_REQUEST, write(key=1), "shop")) == [
        do.Render(run.call, "in_flight", fault),
        do.Perform(slow),
    ]
    assert run.end(1) == [do.NeedWorker()]


@pytest.mark.parametrize(
    ("faults", "exit_", "restarts"),
    [
        ([], (1, "KeyError"), False),
        ([], (-11, None), False),
        ([], (75, None), True),
        ([at("reset", "before")], (1, "OSError"), True),
        ([at("crash", event="worker.exit")], (0, None), True),
    ],
)
def test_when_a_worker_is_started_again(faults, exit_, restarts):
    run = started(*faults)
    run.send()
    assert run.end(*exit_) == [do.NeedWorker() if restarts else do.EndRun(RunEnd("exit"))]


def test_a_failing_worker_that_has_reported_on_every_job_is_not_started_again():
    run = started(jobs=frozenset("AB"), restarts=1)
    run.handle(on.WorkerSaid("worker-1", Claim("failed", job="A")))
    assert run.end(1) == [do.NeedWorker()]
    run.start()
    run.handle(on.WorkerSaid("worker-2", Claim("failed", job="B")))
    assert run.end(1) == [do.EndRun(RunEnd("exit"))]


def test_damage_fires_only_once_it_has_changed_something():
    run = started(at("checkpoint_corrupt", event="worker.resume"), records_resume=True)
    run.end(1)
    assert run.handle(on.ReadyToStart()) == [do.DamageState("checkpoint_corrupt"), do.StartWorker("worker-2", 0.0)]
    assert run.events[-1] == "runner worker.resume"
    for _ in range(2):
        run.handle(on.StateDamaged())
    assert run.events[-2:] == ["runner worker.resume", "injector fault"]


def test_an_engine_goes_on_from_the_events_of_another():
    first = started(crash := at("crash", "before"))
    first.send()
    first.end(-9)
    second = Driver()
    second.journal.events += first.journal.events
    second.engine = Engine(Schedule("test", [crash, at("crash", "before", 2)]), RestartRules(), second.journal)
    second.handle = second.engine.handle
    second.start()
    assert second.send() == [do.KillWorker("worker-2")]


FAULTS = st.builds(
    at,
    st.sampled_from([kind for kind, entry in CATALOG.items() if entry.strikes("http.request", HTTP_REQUEST)]),
    st.sampled_from(["before", "after"]),
    st.integers(1, 5),
)


@given(st.lists(FAULTS, max_size=4), st.lists(st.integers(0, 9), max_size=40))
def test_any_schedule_in_any_order_gives_a_history_that_could_have_happened(faults, choices):
    run, choices = Driver(*faults, kills_at_rest=len(choices) % 2), deque(choices)
    workers, performing, answered = run.engine.workers, [], set()
    ordered, end = deque([do.NeedWorker()]), None
    while end is None:
        choice = choices.popleft() if choices and not ordered else 9
        if not ordered and performing and choice > 3:
            ordered += run.perform(performing.pop(choice % len(performing)))
        elif not ordered and run.engine.awaits_rest and choice > 2:
            ordered += run.handle(on.AtRest())
        elif not ordered and workers.is_other_ready and not workers.is_current_killed and choice == 8:
            ordered += run.handle(on.WorkerWaits())
        elif not ordered and not workers.is_current_killed and choice < 9:
            ordered += run.send(Call(HTTP_REQUEST, lookup() if choice == 0 else write(), "shop", max_attempts=2))
        elif not ordered:
            ordered += run.end(choice % 2 if choices else 0)
        else:
            match ordered.popleft():
                case do.NeedWorker():
                    ordered += run.start()
                case do.Perform(call):
                    performing.append(call)
                case do.Deliver(call) | do.Render(call):
                    assert call not in answered
                    answered.add(call)
                case do.EndRun(end):
                    pass
    run.handle(on.Finishing())
    run.journal.record(end, "runner")
    assert find_damage(History(contract=Terms(), schedule=run.schedule, events=run.journal.events)) is None
    assert {worker.state for worker in workers.by_name.values()} == {"ended"}
