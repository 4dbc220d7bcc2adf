"""Announces what happens inside a framework: tool calls, checkpoints, subgraphs and branches."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..protocol import (
    BranchEnded,
    CheckpointRead,
    CheckpointWriting,
    CheckpointWritten,
    Damaged,
    Message,
    Raise,
    SubgraphStarted,
)
from .functions import Functions, raise_injected
from .hooks import after_import
from .link import Link

_inside_saver: ContextVar[bool] = ContextVar("inside_saver", default=False)


def observe_frameworks(wanted: list[str], link: Link, functions: Functions) -> None:
    hooks: dict[str, list[tuple[str, Any]]] = {
        "tools": [
            ("langchain_core.tools.structured", _langchain_tools),
            ("pydantic_ai.tools", _pydantic_ai_tools),
        ],
        "checkpoints": [("langgraph.checkpoint.base", _savers)],
        "subgraphs": [("langgraph.pregel._loop", _subgraphs)],
        "branches": [("langgraph.pregel._runner", _branches)],
    }
    for name in wanted:
        for module, hook in hooks[name]:
            after_import(module, functools.partial(hook, functions if name == "tools" else link))


def _after_init(kind: Any, then: Any) -> None:
    init = kind.__init__

    @functools.wraps(init)
    def init_and_then(self: Any, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        then(self)

    kind.__init__ = init_and_then


def _langchain_tools(functions: Functions, module: Any) -> None:
    def wrap(tool: Any) -> None:
        for name in ("func", "coroutine"):
            if vars(tool).get(name) is not None:
                vars(tool)[name] = functions.wrap(tool.name, vars(tool)[name], "tools")

    _after_init(module.StructuredTool, wrap)


def _pydantic_ai_tools(functions: Functions, module: Any) -> None:
    def wrap(tool: Any) -> None:
        tool.function_schema.function = functions.wrap(tool.name, tool.function_schema.function, "tools")

    _after_init(module.Tool, wrap)


def _ask(link: Link, question: Message) -> Any:
    with link.conversation("workflow") as ask:
        return ask(question)


def _subgraphs(link: Link, module: Any) -> None:
    _after_init(module.PregelLoop, lambda loop: loop.is_nested and _ask(link, SubgraphStarted()))


def _savers(link: Link, module: Any) -> None:
    def watch(kind: Any, **_: object) -> None:
        for name, wrap in (
            ("put", _watch_put),
            ("aput", _watch_put),
            ("get_tuple", _watch_get),
            ("aget_tuple", _watch_get),
        ):
            if name in vars(kind):
                setattr(kind, name, wrap(link, vars(kind)[name]))

    def on_subclass(kind: Any, /, **options: Any) -> None:
        super(module.BaseCheckpointSaver, kind).__init_subclass__(**options)
        watch(kind)

    module.BaseCheckpointSaver.__init_subclass__ = classmethod(on_subclass)


def _watch_put(link: Link, put: Any) -> Any:
    def describe(config: Any, checkpoint: Any) -> CheckpointWriting:
        place = config["configurable"]
        task, is_subgraph = str(place.get("thread_id")), bool(place.get("checkpoint_ns"))
        return CheckpointWriting(checkpoint["id"], task, place.get("checkpoint_id"), is_subgraph)

    def watched(saver: Any, config: Any, checkpoint: Any, *args: Any, **options: Any) -> Any:
        if _inside_saver.get():  # an async method that calls its sync twin is one write
            return put(saver, config, checkpoint, *args, **options)
        with link.conversation("workflow") as ask:
            ask(describe(config, checkpoint))
            stored = put(saver, config, checkpoint, *args, **options)
            ask(CheckpointWritten())
        return stored

    async def watched_async(saver: Any, config: Any, checkpoint: Any, *args: Any, **options: Any) -> Any:
        import asyncio

        token = _inside_saver.set(True)
        try:
            with link.conversation("workflow") as ask:
                await asyncio.to_thread(ask, describe(config, checkpoint))  # the agent runs on while a write is held
                stored = await put(saver, config, checkpoint, *args, **options)
                ask(CheckpointWritten())
        finally:
            _inside_saver.reset(token)
        return stored

    return functools.wraps(put)(watched_async if inspect.iscoroutinefunction(put) else watched)


def _watch_get(link: Link, get: Any) -> Any:
    def damage_for(config: Any, found: Any) -> str | None:
        place = config["configurable"]
        if found is None or place.get("checkpoint_id") or place.get("checkpoint_ns"):
            return None
        answer = _ask(link, CheckpointRead())
        damage = answer.kind if isinstance(answer, Damaged) else None
        if damage == "checkpoint_corrupt":
            raise ValueError("the checkpoint cannot be decoded")
        if damage == "checkpoint_newer":
            found.checkpoint["v"] += 1000
        return "checkpoint_missing" if damage == "checkpoint_stale" and not found.parent_config else damage

    def watched(saver: Any, config: Any) -> Any:
        damage = damage_for(config, found := get(saver, config))
        if damage == "checkpoint_stale":
            return get(saver, found.parent_config)
        return None if damage == "checkpoint_missing" else found

    async def watched_async(saver: Any, config: Any) -> Any:
        damage = damage_for(config, found := await get(saver, config))
        if damage == "checkpoint_stale":
            return await get(saver, found.parent_config)
        return None if damage == "checkpoint_missing" else found

    return functools.wraps(get)(watched_async if inspect.iscoroutinefunction(get) else watched)


def _branches(link: Link, module: Any) -> None:
    def watching(tick: Any) -> Any:
        def tick_and_watch(runner: Any, tasks: Any, *args: Any, **options: Any) -> Any:
            tasks = list(tasks)
            for task in tasks:
                object.__setattr__(task, "proc", _Branch(link, task, sorted({each.name for each in tasks})))
            return tick(runner, tasks, *args, **options)

        return tick_and_watch

    for name in ("tick", "atick"):
        setattr(module.PregelRunner, name, watching(getattr(module.PregelRunner, name)))


class _Branch:
    """A node's runnable. It fails inside LangGraph's own retry and error handling, as a real failure would."""

    def __init__(self, link: Link, task: Any, siblings: list[str]) -> None:
        self._link, self._task, self._proc, self._siblings = link, task, task.proc, siblings

    def __getattr__(self, name: str) -> Any:
        return getattr(self._proc, name)

    def invoke(self, *args: Any, **options: Any) -> Any:
        with self._running():
            return self._proc.invoke(*args, **options)

    async def ainvoke(self, *args: Any, **options: Any) -> Any:
        with self._running():
            return await self._proc.ainvoke(*args, **options)

    async def astream(self, *args: Any, **options: Any) -> Any:
        with self._running():
            async for chunk in self._proc.astream(*args, **options):
                yield chunk

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._arrive(error)
            raise
        self._arrive(None)

    def _arrive(self, error: Exception | None) -> None:
        if any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__):  # an interrupt is no failure
            return
        ended = BranchEnded(self._task.name, "succeeded", self._siblings)
        if error is not None:
            ended = ended._replace(state="timed_out" if "Timeout" in type(error).__name__ else "failed")
        answer = _ask(self._link, ended)
        if isinstance(answer, Raise) and error is None:
            self._task.writes.clear()
            raise_injected(answer)
