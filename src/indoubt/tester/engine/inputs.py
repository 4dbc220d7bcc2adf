"""What the engine can be told."""

from msgspec import Struct

from indoubt.history.events import AnyEvent, Claim, Note, RunEnd, WorkerExit, WorkerTrigger
from indoubt.tester.engine.calls import Answer, Call


class ReadyToStart(Struct, frozen=True):
    """The runner can start the next worker."""


class WorkerStarted(Struct, frozen=True):
    worker: str
    pid: int
    pause: float = 0.0


class WorkerSaid(Struct, frozen=True):
    worker: str
    said: Claim | Note | WorkerTrigger


class WorkerGone(Struct, frozen=True):
    """Its process is dead, so a connection that now closes is no caller giving up. Real tools may still be running."""

    worker: str


class WorkerEnded(Struct, frozen=True):
    worker: str
    exit: WorkerExit
    has_finished_job: bool = False  # a server, which is killed for that reason alone


class StopRequested(Struct, frozen=True):
    """Kill the worker. With an `end`, that is how the run ends."""

    worker: str
    end: RunEnd | None = None


class CallArrived(Struct, frozen=True):
    worker: str
    call: Call


class CallPerformed(Struct, frozen=True):
    call: Call
    answer: Answer | None  # None if the worker died in the middle of it


class FaultRendered(Struct, frozen=True):
    """The reply that a boundary made for a fault."""

    call: Call
    reply: AnyEvent


class CallerLeft(Struct, frozen=True):
    call: Call


class WaitedTooLong(Struct, frozen=True):
    """A caller that gets no reply is keeping the run waiting in real time."""

    call: Call


class StateDamaged(Struct, frozen=True):
    """The damage that was ordered has changed something that the agent can see."""


class CannotServe(Struct, frozen=True):
    actor: str
    problem: str


class AtRest(Struct, frozen=True):
    """Every thread of the current worker has gone as far as it can."""


class WorkerWaits(Struct, frozen=True):
    """The current worker has waited as long as the other copy's patience lasts."""


class TimePassed(Struct, frozen=True):
    pass


class Finishing(Struct, frozen=True):
    """No worker is left, so every write that is still on its way lands now."""


Input = (
    ReadyToStart
    | WorkerStarted
    | WorkerSaid
    | WorkerGone
    | WorkerEnded
    | StopRequested
    | CallArrived
    | CallPerformed
    | FaultRendered
    | CallerLeft
    | WaitedTooLong
    | StateDamaged
    | CannotServe
    | AtRest
    | WorkerWaits
    | TimePassed
    | Finishing
)
