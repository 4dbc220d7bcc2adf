"""What the engine can ask for."""

from msgspec import Struct

from indoubt.history.events import FaultKind, RunEnd
from indoubt.history.schedule import Fault
from indoubt.tester.engine.calls import Call
from indoubt.tester.faults import Sees


class Perform(Struct, frozen=True):
    """Answer with CallPerformed, at once or when a real server has."""

    call: Call


class Deliver(Struct, frozen=True):
    call: Call


class Render(Struct, frozen=True):
    """Show the caller this instead of its answer. If that is a reply, answer with FaultRendered."""

    call: Call
    sees: Sees
    fault: Fault | None = None


class NeedWorker(Struct, frozen=True):
    """Answer with ReadyToStart, from outside any call."""


class StartWorker(Struct, frozen=True):
    worker: str
    pause: float
    step: int = 0
    copy_of: str | None = None  # the worker that is still at the same job
    backs_off: bool = False  # the last one died by itself, perhaps only because a lock has yet to go stale


class KillWorker(Struct, frozen=True):
    worker: str
    loses_unsynced: bool = False


class SendSigterm(Struct, frozen=True):
    worker: str


class PauseWorker(Struct, frozen=True):
    worker: str


class WakeWorker(Struct, frozen=True):
    worker: str


class SetTimer(Struct, frozen=True):
    """It lasts as long as the worker does."""

    worker: str
    seconds: float


class RevokeJob(Struct, frozen=True):
    job: str | None


class DamageState(Struct, frozen=True):
    """Answer with StateDamaged, if and when it takes effect."""

    kind: FaultKind


class EndRun(Struct, frozen=True):
    end: RunEnd


Command = (
    Perform
    | Deliver
    | Render
    | NeedWorker
    | StartWorker
    | KillWorker
    | SendSigterm
    | PauseWorker
    | WakeWorker
    | SetTimer
    | RevokeJob
    | DamageState
    | EndRun
)
