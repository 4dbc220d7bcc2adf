"""Whose call it is. A call runs under the job that its author meant, or is refused.

A context variable carries a scope into the tasks that its block starts. It does not reach a new thread or process,
and it leaks out of a generator at each `yield`. So a scope also knows its process, and the frame that opened it.
"""

import dis
import functools
import inspect
import sys
import threading
from contextvars import ContextVar
from types import CodeType, FrameType

from indoubt.ledger import children, owners
from indoubt.ledger.operation import Caller

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")
_ENTER_HERE = "Enter ledger.scope() where the call is made, or give the effect a job= template"

_innermost: ContextVar[Scope | None] = ContextVar("indoubt.scope", default=None)
_scoped_by: dict[str, str] = {}  # for each database, the last process here to open a scope for another job


class Scope:
    """One `with ledger.scope():` block."""

    def __init__(self, scopes: Scopes, job: str | None, subject: str | None, grant: str | None) -> None:
        self.scopes = scopes
        self._given = job, subject, grant
        self.is_open = False

    def __enter__(self) -> None:
        scopes, (job, subject, grant) = self.scopes, self._given
        self.process, self.runner = owners.own_name(), _runner()
        self.frame: FrameType | None = _opener(sys._getframe(1))
        self.is_in_generator = _is_generator(self.frame)
        self.outer = _innermost.get()
        outer, doubt = scopes.find()
        self.doubt: str | None = doubt if job is None else None
        self.caller: Caller = Caller(job or outer.job, subject or outer.subject, grant or outer.grant)
        self.is_open = True
        scopes.note_opened(self)
        _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self.is_open = False
        self.scopes.note_closed(self)
        self.frame = None
        inner = _innermost.get()
        while inner is not None and inner is not self and inner.is_in_generator:
            inner = inner.outer
        if inner is self:  # a generator may end in another context than it began in
            _innermost.set(self.outer)


class Scopes:
    """The scopes of one `Ledger`."""

    def __init__(self, database: str, default: Caller, *, has_own_job: bool) -> None:
        self._database, self._default, self._has_own_job = database, default, has_own_job
        self._home = owners.own_name(), threading.get_ident()
        self._by_frame: dict[FrameType | None, list[Scope]] = {}
        self._in_generators: set[Scope] = set()
        children.introduce_to_children()

    def caller(self, job: str | None = None) -> Caller:
        """For a call that acts or decides. With `job`, only the subject and the grant are the scope's."""
        caller, doubt = self.find()
        if job is not None:
            return Caller(job, caller.subject, caller.grant)
        if doubt is not None:
            raise RuntimeError(f"{doubt}, so its job is not known, and nothing was done. {_ENTER_HERE}")
        return caller

    def find(self) -> tuple[Caller, str | None]:
        """The caller as far as it is known, and why its job may not be the one that was meant."""
        scope = _innermost.get()
        if scope is None and not self._in_generators:
            return self._default, self._doubt_without_scope()
        on_stack = self._innermost_on_stack() if self._in_generators else None
        found = [on_stack] if on_stack else self._inherited(scope)
        if not found:
            return self._default, self._doubt_without_scope()
        scope = found[0]
        if scope.process != owners.own_name():
            return self._default, "this process was forked inside ledger.scope(), and may since serve other jobs"
        if any(other.caller.job != scope.caller.job for other in found[1:]):
            return self._default, "this task or thread was started while generators were inside ledger.scope()"
        if not scope.is_open and scope.is_in_generator:
            return self._default, "this task or thread has outlived the ledger.scope() of a generator"
        if not scope.is_open and _is_in_a_tasks_loop():
            return self._default, "this task has outlived the ledger.scope() that started it, and runs a loop"
        return scope.caller, scope.doubt

    def note_opened(self, scope: Scope) -> None:
        self._by_frame.setdefault(scope.frame, []).append(scope)
        if scope.is_in_generator:
            self._in_generators.add(scope)
        if scope.caller.job != self._default.job and _scoped_by.get(self._database) != owners.own_name():
            _scoped_by[self._database] = owners.own_name()
            children.tell_children_of_scopes(self._database)

    def note_closed(self, scope: Scope) -> None:
        self._in_generators.discard(scope)
        self._by_frame[scope.frame].remove(scope)
        if not self._by_frame[scope.frame]:
            del self._by_frame[scope.frame]

    def _innermost_on_stack(self) -> Scope | None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame not in self._by_frame:
            frame = frame.f_back
        return None if frame is None else self._by_frame[frame][-1]

    def _inherited(self, scope: Scope | None) -> list[Scope]:
        """The scopes that the context may have come from. None of them is a generator that is on the stack."""
        generators: list[Scope] = []
        while scope is not None and (scope.scopes is not self or scope.is_in_generator):
            if scope.scopes is self and scope.runner != _runner():  # else it has only leaked to its consumer
                generators.append(scope)
            scope = scope.outer
        running = [each for each in generators if each.frame is not None and not _is_at_yield(each.frame)]
        if len(running) == 1:
            return running
        return generators if scope is None else [*generators, scope]

    def _doubt_without_scope(self) -> str | None:
        if self._database not in _scoped_by and not children.parent_uses_scopes(self._database):
            return None
        if self._has_own_job and self._is_plainly_outside():
            return None
        return (
            "this call is outside ledger.scope(), which the program uses elsewhere (for the ledger's own job, write "
            f"scope({self._default.job!r}))"
        )

    def _is_plainly_outside(self) -> bool:
        """On the thread that made the ledger, and not in a generator that a scope may have handed out."""
        if self._home != (owners.own_name(), threading.get_ident()) or children.parent_uses_scopes(self._database):
            return False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and not _is_generator(frame):
            frame = frame.f_back
        return frame is None


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _GENERATOR)


def _opener(frame: FrameType) -> FrameType:
    """The frame whose block it is. A context manager that opens a scope does so for whoever enters it."""
    while frame.f_back is not None:
        is_managed = _is_generator(frame) and frame.f_back.f_code.co_name in _ENTERING
        if not is_managed and frame.f_code.co_name not in _ENTERING:
            break
        frame = frame.f_back
    return frame


def _runner() -> tuple[int, int]:
    task = None
    if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop() is not None:
        task = asyncio.current_task()
    return threading.get_ident(), id(task)


def _is_at_yield(frame: FrameType) -> bool:
    """Rather than running, or waiting at an `await`."""
    return frame.f_lasti in _yields(frame.f_code)


def _is_in_a_tasks_loop() -> bool:
    """A task that loops, such as a queue's consumer, may be doing another job's work by now."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_async = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        if is_async and any(frame.f_lasti in loop for loop in _loops(frame.f_code)):
            return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=1024)
def _loops(code: CodeType) -> list[range]:
    jumps = (step for step in dis.get_instructions(code) if "JUMP_BACKWARD" in step.opname)
    return [range(jump.argval, jump.offset) for jump in jumps if "NO_INTERRUPT" not in jump.opname]  # that is `await`


@functools.lru_cache(maxsize=1024)
def _yields(code: CodeType) -> set[int]:
    """The offsets of each `yield`, and of the instruction after it, where newer Pythons say that a frame is."""
    resumes = (step for step in dis.get_instructions(code) if step.opname == "RESUME" and (step.arg or 0) & 3 == 1)
    return {offset for step in resumes for offset in (step.offset - 2, step.offset)}
