"""For MCP servers: `MCPServer("shop", extensions=[LedgerExtension(ledger)])`."""

from typing import Any

from mcp.server.extension import Extension
from mcp_types import CallToolRequestParams, CallToolResult, TextContent

from indoubt.integrations.briefing import Job, briefing
from indoubt.ledger.ledger import Ledger


class LedgerExtension(Extension):
    """`job` is a name, or a function of the request's context. It must give the same after a restart."""

    identifier = "indoubt.ledger/outcomes"

    def __init__(self, ledger: Ledger, *, job: Job = None) -> None:
        self._ledger = ledger
        self._job = job

    async def intercept_tool_call(self, params: CallToolRequestParams, ctx: Any, call_next: Any) -> Any:
        answer = None
        with briefing(self._ledger, self._job, ctx) as told:
            answer = await call_next(ctx)
        if told.words is None or not getattr(answer, "is_error", answer is None):
            return answer
        return CallToolResult(content=[TextContent(type="text", text=told.words)], is_error=True)
