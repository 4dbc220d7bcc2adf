"""Through each real framework: what the model is told, and that the examples pass a check."""

import asyncio
import json
from contextlib import suppress

import pytest
from support import ROOT

from indoubt import InDoubt, Ledger


def through_langchain(ledger, tool, args, job):
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    from indoubt.integrations.langgraph import LedgerMiddleware

    middleware = LedgerMiddleware(ledger, job=job)
    node = ToolNode([tool], wrap_tool_call=middleware.wrap_tool_call, awrap_tool_call=middleware.awrap_tool_call)
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    state = {"messages": [AIMessage("", tool_calls=[{"name": "refund", "args": args, "id": "1"}])]}
    told = asyncio.run(graph.ainvoke(state))["messages"][-1].content
    assert graph.invoke(state)["messages"][-1].content == told
    return told


def through_pydantic_ai(ledger, tool, args, job, timeout=None):
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from indoubt.integrations.pydantic_ai import LedgerCapability

    def model(messages, _):
        last = messages[-1].parts[-1]
        return ModelResponse([TextPart(last.content) if len(messages) > 1 else ToolCallPart("refund", args)])

    agent = Agent(
        FunctionModel(model), tools=[tool], capabilities=[LedgerCapability(ledger, job)], tool_timeout=timeout
    )
    return asyncio.run(agent.run("go")).output


def through_openai_agents(ledger, tool, args, job, timeout=None):
    from agents import function_tool
    from agents.tool import invoke_function_tool
    from agents.tool_context import ToolContext

    from indoubt.integrations.openai_agents import ledger_tools

    (wrapped,) = ledger_tools(ledger, [function_tool(tool, timeout=timeout)], job=job)
    context = ToolContext(None, tool_name="refund", tool_call_id="1", tool_arguments=json.dumps(args))
    return asyncio.run(invoke_function_tool(function_tool=wrapped, context=context, arguments=json.dumps(args)))


def through_mcp(ledger, tool, args, job):
    from mcp import Client
    from mcp.server.mcpserver import MCPServer

    from indoubt.integrations.mcp import LedgerExtension

    server = MCPServer("shop", extensions=[LedgerExtension(ledger, job=job)])
    server.tool()(tool)

    async def call():
        async with Client(server) as client:
            return (await client.call_tool("refund", args)).content[0].text

    return asyncio.run(call())


@pytest.mark.parametrize("call", [through_langchain, through_pydantic_ai, through_openai_agents, through_mcp])
def test_the_model_is_told_plainly(tmp_path, call):
    ledger, calls = Ledger(tmp_path / "db"), []

    @ledger.effect(key="refund:{order}")
    def refund(order: str, amount: int) -> str:
        """Refund an order."""
        calls.append(order)
        if order == "lost":
            raise TimeoutError("SECRET")
        return "refunded"

    def ask(order, amount=40, job="ticket-1"):
        return call(ledger, refund, {"order": order, "amount": amount}, lambda _: job)

    ledger.revoke(job="ticket-2")
    assert ask("A") == ask("A") == "refunded"
    assert ask("A", 41).startswith("CONFLICT: this action was already requested with a different amount")
    assert ask("A", job="ticket-2").startswith("DENIED (REVOKED)")
    assert ask("lost").startswith("OUTCOME UNKNOWN")
    assert "SECRET" not in ask("lost")
    assert calls == ["A", "lost"]


@pytest.mark.parametrize("call", [through_langchain, through_pydantic_ai, through_mcp])
def test_a_tool_that_handles_doubt_itself_keeps_its_words(tmp_path, call):
    ledger = Ledger(tmp_path / "db")

    def refund() -> str:
        """Refund an order."""
        with suppress(InDoubt):
            ledger.effect(key="k")(lambda: 1 / 0)()
        return "handed to a person"

    assert call(ledger, refund, {}, None) == "handed to a person"


@pytest.mark.parametrize("call", [through_pydantic_ai, through_openai_agents])
def test_a_frameworks_timeout_does_not_hide_the_doubt(tmp_path, call):
    ledger = Ledger(tmp_path / "db")

    @ledger.effect(key="k")
    async def refund() -> str:
        """Refund an order."""
        await asyncio.sleep(60)

    assert call(ledger, refund, {}, None, timeout=1).startswith("OUTCOME UNKNOWN")


@pytest.mark.parametrize(("given", "outcome"), [({}, "require_approval"), ({"amount": 5}, "invoke")])
def test_a_default_that_needs_approval_still_needs_it(tmp_path, given, outcome):
    from agents import RunContextWrapper, function_tool
    from agents.run_internal.tool_execution import function_needs_approval
    from openai.types.responses import ResponseFunctionToolCall

    from indoubt.integrations.openai_agents import ledger_tools

    @function_tool(needs_approval=lambda _, arguments, __: arguments.get("amount", 0) > 100)
    def refund(amount: int = 500) -> str:
        return "refunded"

    call = ResponseFunctionToolCall(call_id="1", name="refund", arguments=json.dumps(given), type="function_call")
    for tool in (refund, *ledger_tools(Ledger(tmp_path / "db"), [refund])):
        assert asyncio.run(function_needs_approval(tool, RunContextWrapper(None), call)).outcome == outcome


def test_a_langgraph_interrupt_pauses_and_a_command_is_replayed(tmp_path):
    from langchain_core.messages import AIMessage, ToolMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command, interrupt

    from indoubt.integrations.langgraph import LedgerMiddleware

    ledger, sent = Ledger(tmp_path / "db"), []

    @ledger.effect(key="k", max_attempts=1)
    def refund() -> Command:
        """Refund an order."""
        sent.append(interrupt("Approve?"))
        return Command(update={"messages": [ToolMessage("refunded", tool_call_id="1")]})

    node = ToolNode([refund], wrap_tool_call=LedgerMiddleware(ledger).wrap_tool_call)
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile(InMemorySaver())
    state = {"messages": [AIMessage("", tool_calls=[{"name": "refund", "args": {}, "id": "1"}])]}
    first, second = ({"configurable": {"thread_id": name}} for name in "12")
    assert graph.invoke(state, first)["__interrupt__"][0].value == "Approve?"
    assert ledger.find("k").state == "not_applied"
    assert graph.invoke(Command(resume="yes"), first)["messages"][-1].content == "refunded"
    assert graph.invoke(state, second)["messages"][-1].content == "refunded"
    assert sent == ["yes"]


def test_pydantic_ai_gets_its_approval(tmp_path):
    from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, DeferredToolResults, RunContext
    from pydantic_ai.models.test import TestModel

    from indoubt.integrations.pydantic_ai import LedgerCapability

    ledger = Ledger(tmp_path / "db")
    agent = Agent(TestModel(), output_type=[str, DeferredToolRequests], capabilities=[LedgerCapability(ledger)])

    @agent.tool
    @ledger.effect(key="k", exclude=["context"])
    def wire(context: RunContext[None]) -> str:
        if not context.tool_call_approved:
            raise ApprovalRequired
        return "sent"

    paused = asyncio.run(agent.run("go"))
    approved = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    resumed = asyncio.run(agent.run(message_history=paused.all_messages(), deferred_tool_results=approved))
    assert "sent" in resumed.output
    assert ledger.find("k").state == "committed"


@pytest.mark.parametrize("contract", ["indoubt.toml", "lookup.toml"])
@pytest.mark.parametrize("example", ["http", "langgraph", "pydantic-ai", "openai-agents", "mcp"])
@pytest.mark.slow
@pytest.mark.full_only("[!h]*-lookup.toml")
def test_every_run_of_each_example_recovers(project, example, contract, full):
    result = project.check(path=ROOT / "examples" / "ledger" / example / contract, depth=2 if full else 1)
    print(example, contract, result["verdicts"], result["seconds"])
    assert (result["verdict"], result["workers"]) == ("recovered", "forked")
