"""An MCP server that keeps its refunds in SQLite. It can refund twice."""

import sqlite3

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations

server = MCPServer("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def order_total(order: str) -> int:
    """What an order cost."""
    return 40


@server.tool()
def refund(order: str, amount: int) -> dict:
    """Refund an order."""
    with sqlite3.connect("shop.db") as db:
        db.execute("CREATE TABLE IF NOT EXISTS refunds (reference TEXT, amount INTEGER)")
        db.execute("INSERT INTO refunds VALUES (?, ?)", (order, amount))
        return {"id": f"re_{db.execute('SELECT max(rowid) FROM refunds WHERE reference = ?', (order,)).fetchone()[0]}"}


if __name__ == "__main__":
    server.run()
