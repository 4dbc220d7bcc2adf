"""In front of a real MCP server. Messages pass unchanged, so every revision works; only tool calls are read."""
