"""For LangChain's `create_agent`, and LangGraph's `ToolNode`."""

from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest

from indoubt.integrations.briefing import Briefing, Job, briefing
from indoubt.ledger.ledger import Ledger


class LedgerMiddleware(AgentMiddleware[Any, Any]):
    """`job` is a name, or a function of the `ToolCallRequest`. It must give the same after a restart."""

    def __init__(self, ledger: Ledger, *, job: Job = None) -> None:
        super().__init__()
        self._ledger = ledger
        self._job = job

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        answer = None
        with briefing(self._ledger, self._job, request) as told:
            answer = handler(request)
        return _answer(request, answer, told)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        answer = None
        with briefing(self._ledger, self._job, request) as told:
            answer = await handler(request)
        return _answer(request, answer, told)


def _answer(request: ToolCallRequest, answer: Any, told: Briefing) -> Any:
    has_failed = answer is None or getattr(answer, "status", None) == "error"
    if told.words is None or not has_failed:
        return answer
    call = request.tool_call
    return ToolMessage(told.words, tool_call_id=call["id"], name=call["name"], status="error")
