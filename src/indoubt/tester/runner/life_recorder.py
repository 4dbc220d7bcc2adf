"""Writes down the life of a real worker, unless it does something that could not be played back."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial

from indoubt.history import events
from indoubt.history.events import Claim, FileWrite, Note, WorkerExit
from indoubt.tester.engine import inputs
from indoubt.tester.engine.engine import Engine
from indoubt.tester.engine.journal import Journal
from indoubt.tester.net.http_server import Client, Request
from indoubt.tester.runner import lives
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.lives import Action, Files, Hearing, Life, Step

MAX_STEPS = 2_000
MAX_FILE_BYTES = 4 * 2**20  # of all the states that a life keeps before its end

# Playing a life makes these again. Any other comes from something that it lacks.
_REPEATABLE = (
    *(events.WorkerStart, events.FaultFired, events.Hangup, events.Claim, events.Note, events.Commit),
    *(events.HttpRequest, events.HttpReply, events.ModelRequest, events.ModelReply, events.ToolCall, events.ToolReply),
    *(events.FileWrite, events.FileLock),
)


class LifeRecorder:
    """For one worker."""

    def __init__(
        self,
        start: bytes,
        files: Files,
        pid: int,
        *,
        engine: Engine,
        journal: Journal,
        clock: RunClock,
        hearing: Hearing,
        save_files: Callable[[], Files | None],
        keeps_each_state: bool,
    ) -> None:
        self._life: Life | None = Life(start, pid)
        self._engine, self._journal, self._clock, self._hearing = engine, journal, clock, hearing
        self._save_files, self._room_bytes = save_files, MAX_FILE_BYTES if keeps_each_state else 0
        self._files: Files | None = files  # None once they may have changed
        self._began, self._skipped, self._first_event = clock.now(), clock.skipped, len(journal.events)
        self._heard = start
        self._said: list[tuple[float, Claim | Note]] = []
        self._is_in_step = False

    def give_up(self) -> None:
        self._life = None

    def describe(self, given: inputs.Input) -> Action | None:
        """The worker's part in an input of the engine's, unless that only follows from one of its steps."""
        withheld = self._engine.withheld
        match given:
            case inputs.CallArrived(_, call) if isinstance(call.event, FileWrite | events.FileLock):
                return lives.UsedFile(call.type, copy(call.event))
            case inputs.CallerLeft(call) | inputs.WaitedTooLong(call) if call in withheld:
                return lives.StoppedWaiting(list(withheld).index(call), isinstance(given, inputs.WaitedTooLong))
            case inputs.AtRest():
                return lives.CameToRest()
            case inputs.StopRequested(_, end) if end is not None and end.reason == "endless_wait":
                return lives.WaitedForEver()
            case inputs.StopRequested():
                self.give_up()
            case inputs.WorkerSaid(_, Claim() | Note() as said):
                self._said.append((self._clock.now() - self._began, copy(said)))
        return None

    @contextmanager
    def step(self, action: Action) -> Iterator[int]:
        """Around all that the action sets off. Gives its position."""
        # What is heard between steps, such as the end of a long poll, would never come to a worker that is played.
        if self._is_in_step or self._hearing.unread or (self._life and len(self._life.steps) >= MAX_STEPS):
            self.give_up()
        if self._life is None or self._engine.workers.is_current_killed:
            yield -1
            self._hearing.unread.clear()
            return
        if self._files is None and self._room_bytes > 0:
            self._files = self._save_files()
            self._room_bytes -= sum(len(file.content) for file in self._files.saved) if self._files else MAX_FILE_BYTES
        step = self._add_step(self._life, action)
        self._is_in_step = True
        yield len(self._life.steps) - 1
        self._is_in_step = False
        if self._engine.awaits_rest:
            self._hearing.unread.append(lives.AWAITS_REST)
        step.heard = self._heard = self._hearing.read_into(self._heard)
        if isinstance(action, lives.UsedFile | lives.CameToRest):
            self._files = None

    @contextmanager
    def sending(self, endpoint: str, client: Client, request: Request) -> Iterator[None]:
        with self.step(lives.Sent(endpoint, request)) as position:
            client.listener = partial(self._hearing.note_reply, position)
            yield

    def finish(self, exit_: WorkerExit, unjudged_databases: Collection[str]) -> Life | None:
        """Call once the worker is gone, and before its end is recorded."""
        life, happened = self._life, self._journal.events[self._first_event :]
        commits = {event.path for event in happened if isinstance(event, FileWrite) and event.change == "commit"}
        is_repeatable = all(isinstance(event, _REPEATABLE) for event in happened) and not self._hearing.unread
        if life is None or not is_repeatable or not commits.issubset(unjudged_databases) or exit_.idle_seconds:
            return None
        self._files = self._save_files()
        self._add_step(life, lives.Ended(copy(exit_))).heard = self._hearing.read_into(self._heard)
        return life if self._files is not None else None

    def _add_step(self, life: Life, action: Action) -> Step:
        seconds, skipped = self._clock.now() - self._began, self._clock.skipped - self._skipped
        life.steps.append(Step(action, seconds, skipped, self._said or (), self._files))
        self._said = []
        return life.steps[-1]
