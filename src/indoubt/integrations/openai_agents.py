"""For the OpenAI Agents SDK, which by itself tells the model only that an error occurred."""

import copy
from collections.abc import Iterable
from typing import Any

from agents import FunctionTool, default_tool_error_function
from agents.tool_context import ToolContext

from indoubt.integrations.briefing import Job, briefing
from indoubt.ledger.ledger import Ledger


def ledger_tools(ledger: Ledger, tools: Iterable[Any], *, job: Job = None) -> list[Any]:
    """`job` is a name, or a function of the `ToolContext`. It must give the same after a restart."""
    return [_wrap(ledger, tool, job) if isinstance(tool, FunctionTool) else tool for tool in tools]


def _wrap(ledger: Ledger, tool: FunctionTool, job: Job) -> FunctionTool:
    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        answer = None
        with briefing(ledger, job, context) as told:
            answer = await tool.on_invoke_tool(context, arguments)
        # The SDK's error text is an ordinary result, so a tool that handled the error keeps its own words in front.
        if told.words is None or (answer is not None and not isinstance(answer, str)):
            return answer
        return (
            told.words
            if answer in (None, default_tool_error_function(context, Exception()))
            else f"{answer}\n{told.words}"
        )

    wrapped = copy.copy(tool)
    wrapped.on_invoke_tool = invoke
    return wrapped
