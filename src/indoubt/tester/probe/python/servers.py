"""Makes web servers wait in ways that the clock can see."""

from __future__ import annotations

from typing import Any


def use_standard_loop(uvloop: Any) -> None:
    """uvloop keeps its own clock."""
    import asyncio

    vars(uvloop)["Loop"] = asyncio.SelectorEventLoop


def stop_ticking(module: Any) -> None:
    """uvicorn wakes ten times a second to ask whether it should exit, and each would be a jump."""
    import asyncio

    async def main_loop(server: Any) -> None:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        server._indoubt_wake = lambda: loop.is_closed() or loop.call_soon_threadsafe(changed.set)
        while not await server.on_tick(0):
            await changed.wait()
            changed.clear()

    def set_should_exit(server: Any, value: bool) -> None:
        vars(server)["should_exit"] = value
        getattr(server, "_indoubt_wake", bool)()

    module.Server.main_loop = main_loop
    module.Server.should_exit = property(lambda server: vars(server)["should_exit"], set_should_exit)
