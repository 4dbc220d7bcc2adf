"""For PydanticAI: `Agent(..., capabilities=[LedgerCapability(ledger)])`."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelRetry, ToolFailed, ToolRetryError

from indoubt.integrations.briefing import Job, briefing
from indoubt.ledger.ledger import Ledger


@dataclass
class LedgerCapability(AbstractCapability[Any]):
    """`job` is a name, or a function of the `RunContext`. It must give the same after a restart."""

    ledger: Ledger
    job: Job = None

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, args: Any, handler: Any, **_: Any) -> Any:
        with briefing(self.ledger, self.job, ctx) as told:
            try:
                return await handler(args)
            except ModelRetry, ToolRetryError:  # such as the tool's timeout, which has cancelled an effect
                if not told.is_in_doubt:
                    raise
        # Not ModelRetry, which would add an instruction to try again.
        raise ToolFailed(told.words or "")
