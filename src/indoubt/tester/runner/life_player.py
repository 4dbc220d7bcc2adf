"""Plays a recorded life in a worker's place, for as long as it hears what a recorded worker heard."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

from indoubt.history.events import RunEnd, WorkerExit
from indoubt.tester.engine import inputs
from indoubt.tester.engine.calls import Call
from indoubt.tester.engine.engine import Engine
from indoubt.tester.net.http_server import Client, Request
from indoubt.tester.runner import lives
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.lives import Action, Files, Hearing, Life, Lives, Step


class UnknownLifeError(Exception):
    """The worker must start again: with a better life, or else for real."""

    def __init__(self, better: Life | None = None) -> None:
        self.better = better


class Stage(NamedTuple):
    """The run in which it is played."""

    dispatch: Callable[[inputs.Input], None]
    serve_request: Callable[[str, Client, Request], None]
    submit_file_call: Callable[[Call], None]
    must_stop: Callable[[], bool]


class LifePlayer:
    """For one worker."""

    def __init__(self, stage: Stage, engine: Engine, clock: RunClock, hearing: Hearing, library: Lives) -> None:
        self._stage, self._engine, self._clock, self._hearing, self._library = stage, engine, clock, hearing, library
        self._worker = engine.workers.current
        self._began, self._skipped = clock.now(), clock.skipped

    def play(self, life: Life) -> tuple[Life, WorkerExit, Files]:
        """Returns the life that it turned out to be, how it ended, and the files that it left.

        The clock stays held. Raises UnknownLifeError.
        """
        played = self._play_steps(life)
        if self._stage.must_stop():  # a real worker would have been stopped on the way
            raise UnknownLifeError
        return played

    def _play_steps(self, life: Life) -> tuple[Life, WorkerExit, Files]:
        heard, position = life.start, 0
        while True:
            step = life.steps[position]
            self._go_to(step)
            if isinstance(step.action, lives.Ended):
                assert step.files is not None
                return life, copy(step.action.exit), step.files
            self._act(step.action, position)
            if self._engine.awaits_rest:
                self._hearing.unread.append(lives.AWAITS_REST)
            last_heard = list(self._hearing.unread)
            heard = self._hearing.read_into(heard)
            if heard != step.heard:
                if step.files is not None and self._dies_here(step.action, last_heard):
                    return life, WorkerExit(-9), step.files
                life = self._switch(life, heard, position)
            position += 1

    def _go_to(self, step: Step) -> None:
        for seconds, said in step.said:
            self._pass_time(seconds)
            self._stage.dispatch(inputs.WorkerSaid(self._worker, copy(said)))
        self._pass_time(step.time)
        self._clock.skipped = self._skipped + step.skipped
        if self._hearing.unread:
            raise UnknownLifeError

    def _pass_time(self, seconds: float) -> None:
        while (settling := self._engine.next_settling()) is not None and settling <= self._began + seconds:
            self._clock.hold_at(settling)
            self._stage.dispatch(inputs.TimePassed())
        self._clock.hold_at(self._began + seconds)

    def _act(self, action: Action, position: int) -> None:
        dispatch = self._stage.dispatch
        match action:
            case lives.Sent(endpoint, request):
                self._stage.serve_request(endpoint, Client(partial(self._hearing.note_reply, position)), request)
            case lives.UsedFile(call_type, event):
                self._stage.submit_file_call(Call(call_type, copy(event), "files"))
            case lives.StoppedWaiting(place, is_cut_off) if place < len(self._engine.withheld):
                call = list(self._engine.withheld)[place]
                dispatch(inputs.WaitedTooLong(call) if is_cut_off else inputs.CallerLeft(call))
            case lives.CameToRest():
                dispatch(inputs.AtRest())
            case lives.WaitedForEver():
                dispatch(inputs.StopRequested(self._worker, RunEnd("endless_wait")))
            case _:
                raise UnknownLifeError

    def _dies_here(self, action: Action, last_heard: list[bytes]) -> bool:
        """A life that ends in a kill is the beginning of a longer one."""
        is_to_die = self._engine.workers.by_name[self._worker].last_call is not None
        if is_to_die and last_heard == [lives.AWAITS_REST] and self._library.is_sequential:
            self._stage.dispatch(inputs.AtRest())
            last_heard = self._hearing.unread
        return last_heard == [lives.KILLED] and isinstance(action, lives.Sent | lives.UsedFile)

    def _switch(self, life: Life, heard: bytes, position: int) -> Life:
        other = self._library.find(heard)
        if other is None:
            raise UnknownLifeError
        # Otherwise it has drawn other random values, and its steps must be played from the first.
        if not all(map(Step.repeats, life.steps[: position + 1], other.steps, strict=False)):
            raise UnknownLifeError(other)
        return other
