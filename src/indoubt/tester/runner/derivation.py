"""Decides for each worker of a run whether a recorded life is played in its place, and keeps the files in step."""

import hashlib
import math
import time
from collections.abc import Callable

from indoubt.history.events import Hangup, WorkerExit
from indoubt.tester.engine.commands import StartWorker
from indoubt.tester.engine.engine import Engine
from indoubt.tester.engine.journal import Journal
from indoubt.tester.faults import CATALOG
from indoubt.tester.runner.backoff import may_hold_time
from indoubt.tester.runner.clock import RunClock
from indoubt.tester.runner.life_player import LifePlayer, Stage, UnknownLifeError
from indoubt.tester.runner.life_recorder import LifeRecorder
from indoubt.tester.runner.lives import Files, Hearing, Life, Lives
from indoubt.tester.runner.plan import Plan
from indoubt.tester.sandbox.workspace import Workspace

# With an epoch, a restart waits for the next multiple of this, so that alike runs have their workers at equal times.
START_GRID_SECONDS = 0.25

_UNWATCHED_STATE = "/node_modules/"  # some programs keep their own files there, and no step would show a change
_PLAYABLE_FATES = ("lives", "dies", "is_overtaken")


class StartAgainError(Exception):
    """A played worker has come to what no recorded one met. The run is to start again, with these lives."""

    def __init__(self, chosen_lives: dict[int, Life | None]) -> None:
        self.chosen_lives = chosen_lives


def can_be_derived(plan: Plan) -> bool:
    """A signal, a second copy and a lost machine all need real processes."""
    entries = [CATALOG[fault.kind] for fault in plan.schedule.faults]
    return all(entry.worker in _PLAYABLE_FATES and entry.also != "loses_unsynced" for entry in entries)


class Derivation:
    """That of one run."""

    def __init__(
        self,
        plan: Plan,
        library: Lives,
        workspace: Workspace,
        *,
        engine: Engine,
        journal: Journal,
        clock: RunClock,
        is_jobs_file: Callable[[str], object],
        real_offset: Callable[[], float],
    ) -> None:
        """`real_offset` is how far a worker's clock is ahead of the real one, if it has no probe."""
        self.hearing = Hearing(clock.unix_time)
        self.recorder: LifeRecorder | None = None
        self._plan, self._library, self._workspace = plan, library, workspace
        self._engine, self._journal, self._clock = engine, journal, clock
        self._is_jobs_file, self._real_offset = is_jobs_file, real_offset
        self._start = b""
        self._files: Files | None = None  # with which the current worker started
        self._left: tuple[int, Files] | None = None  # by the played worker of that number, and not yet on disk
        self._may_play = True
        self._lived: dict[int, Life] = {}  # by each worker's number

    def choose_life(self, order: StartWorker) -> Life | None:
        """None if the worker is to be real. Raises StartAgainError."""
        number = len(self._engine.workers.by_name) + 1
        self.hearing.unread.clear()
        if self._left is not None and self._library.epoch is None and may_hold_time(self._left[1].saved):
            raise self._start_again(self._left[0])  # they would be older than any that a restart really finds
        self._files = self._save_files() if self._left is None else self._left[1]
        if self._files is None:
            self._may_play = False
            return None
        self._start = self._describe_start(order, number, self._files)
        chosen = self._plan.chosen_lives
        if not self._may_play or (number in chosen and chosen[number] is None):
            return None
        life = chosen.get(number)
        if life is None or life.start != self._start:
            life = self._library.find(self._start)
        if life is not None:
            self._clock.hold_at(self._clock.now())
        return life

    def write_files(self) -> None:
        """Those that played workers have left, for a real one or a savepoint to find."""
        if self._left is None:
            return
        (number, files), self._left = self._left, None
        if self._library.epoch is None and may_hold_time(files.saved):
            raise self._start_again(number)
        age = 0 if self._library.epoch is not None else round((self._unix_time() - files.unix_time) * 1e9)
        saved = [file._replace(modified_ns=file.modified_ns + age) for file in files.saved]
        self._workspace.reset(
            [*(file for file in self._workspace.initial if not self._is_jobs_file(file.path)), *saved]
        )

    def begin_recording(self, pid: int) -> None:
        if self._files is None or self._library.is_full:
            self._may_play = False
            return
        self.recorder = LifeRecorder(
            self._start,
            self._files,
            pid,
            engine=self._engine,
            journal=self._journal,
            clock=self._clock,
            hearing=self.hearing,
            save_files=self._save_files,
            keeps_each_state=self._library.is_sequential,
        )

    def end_recording(self, exit_: WorkerExit) -> None:
        recorder, self.recorder = self.recorder, None
        life = None if recorder is None else recorder.finish(exit_, self._plan.calibration.frameworks_files)
        if life is None:
            self._may_play = False  # a miss would have this worker run a second time
        else:
            self._library.add(life)
            self._lived[len(self._engine.workers.by_name)] = life

    def play(self, stage: Stage, life: Life) -> WorkerExit:
        """Call once the engine knows of the worker. Raises StartAgainError."""
        if self._engine.workers.is_current_killed:
            return WorkerExit(-9)
        number = len(self._engine.workers.by_name)
        player = LifePlayer(stage, self._engine, self._clock, self.hearing, self._library)
        try:
            self._lived[number], exit_, files = player.play(life)
        except UnknownLifeError as unknown:
            raise self._start_again(number, unknown.better) from None
        if self._left is not None or self._files is None or files.digest != self._files.digest:
            self._left = number, files
        return exit_

    def _start_again(self, number: int, life: Life | None = None) -> StartAgainError:
        earlier = {each: lived for each, lived in self._lived.items() if each < number}
        return StartAgainError({**self._plan.chosen_lives, **earlier, number: life})

    def _describe_start(self, order: StartWorker, number: int, files: Files) -> bytes:
        moment: object = None
        if self._library.epoch is not None:
            moment = math.ceil(self._clock.now() / START_GRID_SECONDS) if number > 1 else 0
            self._clock.hold_at(moment * START_GRID_SECONDS)
        elif files.saved:  # it can tell their age
            moment = round(self._clock.skipped), sum(isinstance(event, Hangup) for event in self._journal.events)
        start = self._plan.schedule.seed, number, order.step, order.pause, moment, files.digest
        return hashlib.blake2b(repr(start).encode(), digest_size=16).digest()

    def _save_files(self) -> Files | None:
        saved = self._workspace.save(keeps=lambda path: self._is_jobs_file(path) or _UNWATCHED_STATE in path)
        if saved is None or (saved and not self._workspace.looks_like_others):
            return None
        if any(_UNWATCHED_STATE in file.path for file in saved):
            return None
        return Files.of(saved, self._unix_time())

    def _unix_time(self) -> float:
        return time.time() + self._real_offset()
