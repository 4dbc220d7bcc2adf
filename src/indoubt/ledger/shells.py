"""Do what a call asks for: once for plain functions, and once for coroutines."""

import inspect
import time
from typing import Any
lazy import asyncio

from indoubt.ledger.backend import Backend
from indoubt.ledger.call import Invoke, NeverAwaitedError, NeverDispatchedError, Steps
from indoubt.ledger.context import refusals, running
from indoubt.ledger.errors import InDoubt
from indoubt.ledger.operation import Operation


def drive(backend: Backend, steps: Steps) -> Any:
    resume: Any = steps.send
    answer: Any = None
    while True:
        try:
            step = resume(answer)
        except StopIteration as end:
            return end.value
        except Exception as error:
            _note_refusal(error)
            raise
        try:
            resume = steps.send
            if isinstance(step, Operation):
                answer = backend.perform(step)
            elif isinstance(step, Invoke):
                answer = _invoke(step)
            else:
                time.sleep(step)
        except BaseException as error:
            resume, answer = steps.throw, error


def _invoke(step: Invoke) -> Any:
    token = running.set(step.current)
    try:
        result = step.work(step.ignored)
    finally:
        running.reset(token)
    if inspect.iscoroutine(result):
        result.close()
        raise NeverAwaitedError(
            "a plain function returned a coroutine, which was never run; declare it with `async def`"
        )
    return result


async def drive_async(backend: Backend, steps: Steps) -> Any:
    resume: Any = steps.send
    answer: Any = None
    cancellation: BaseException | None = None
    while True:
        try:
            step = resume(answer)
        except StopIteration as end:
            if cancellation is not None:
                raise cancellation from None
            return end.value
        except Exception as error:
            _note_refusal(error)
            raise cancellation or error  # noqa: B904 - `error` keeps the cause that it has
        try:
            resume = steps.send
            if isinstance(step, Operation):
                # A cancelled call still gives each record a moment, so that it seldom leaves one to the background.
                writing = backend.submit(step)
                if cancellation is not None:
                    writing.cancel()
                try:
                    answer = await writing
                except asyncio.CancelledError as error:
                    cancellation = cancellation or error
                    answer = writing.result()
            elif cancellation is not None:
                raise NeverDispatchedError if isinstance(step, Invoke) else cancellation
            else:
                try:
                    answer = await (_invoke_async(step) if isinstance(step, Invoke) else asyncio.sleep(step))
                except asyncio.CancelledError as error:
                    cancellation = error
                    raise
        except GeneratorExit:
            steps.close()
            raise
        except BaseException as error:
            resume, answer = steps.throw, error


async def _invoke_async(step: Invoke) -> Any:
    token = running.set(step.current)
    try:
        result = step.work(step.ignored)
        return await result if inspect.isawaitable(result) else result
    except BaseException as error:
        if not isinstance(error, Exception) and (noted := refusals.get()) is not None:
            noted.append(InDoubt("it was cancelled", key=step.current.name, job=step.current.job))
        raise
    finally:
        running.reset(token)


def _note_refusal(error: Exception) -> None:
    if (noted := refusals.get()) is not None:
        noted.append(error)
