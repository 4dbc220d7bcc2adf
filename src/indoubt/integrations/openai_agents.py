"""For the OpenAI Agents SDK, which by itself tells the model only that an error occurred."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

from agents import FunctionTool, default_tool_error_function
from agents.tool_context import ToolContext

from indoubt.integrations.briefing import Job, briefing
from indoubt.ledger.ledger import Ledger

_BRIEFING = "_indoubt_briefing"


def ledger_tools(ledger: Ledger, tools: Iterable[Any], *, job: Job = None) -> list[Any]:
    """`job` is a name, or a function of the `ToolContext`. It must give the same after a restart."""
    return [_wrap(ledger, tool, job) if isinstance(tool, FunctionTool) else tool for tool in tools]


def _wrap(ledger: Ledger, tool: FunctionTool, job: Job) -> FunctionTool:
    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        answer = None
        with briefing(ledger, job, context) as told:
            setattr(context, _BRIEFING, told)
            answer = await tool.on_invoke_tool(context, arguments)
        # The SDK's error text is an ordinary result, so a tool that handled the error keeps its own words in front.
        if told.words is None or (answer is not None and not isinstance(answer, str)):
            return answer
        is_default = answer in (None, default_tool_error_function(context, Exception()))
        return told.words if is_default else f"{answer}\n{told.words}"

    def on_timeout(context: Any, error: Exception) -> Any:
        told, own = getattr(context, _BRIEFING, None), tool.timeout_error_function
        return (told and told.words) or (own(context, error) if own else str(error))

    wrapped = copy.copy(tool)
    invoker: Any = copy.copy(wrapped.on_invoke_tool)
    # Only through its own invoker does the SDK see that validation changes the arguments, and so ask for approval.
    if hasattr(invoker, "_invoke_tool_impl"):
        invoker._invoke_tool_impl = functools.wraps(invoker._invoke_tool_impl)(invoke)
    wrapped.on_invoke_tool = invoker if hasattr(invoker, "_invoke_tool_impl") else invoke
    if tool.timeout_seconds is not None:
        wrapped.timeout_error_function = on_timeout
    return wrapped
