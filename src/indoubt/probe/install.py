"""Switches the probe on in this interpreter."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .guard import Guard
from .imports import ImportWatcher
from .link import Link, read_settings
from .origins import Origins
from .sites import report_call_sites

if TYPE_CHECKING:
    from .clock import Clock


def install() -> tuple[ImportWatcher, Clock | None]:
    settings = read_settings()
    link = Link(settings["link"])
    origins = Origins(settings["entry_package"])
    clock = None
    if settings["clock"]:
        # Imported here, so that --cold pays for no shortcut.
        from .certificates import defer_certificate_loading
        from .clock import Clock
        from .waits import virtualise_waits

        clock = Clock(settings["clock"], link)
        clock.replace_readings()
        virtualise_waits(clock)
        defer_certificate_loading()
    report_call_sites(link, origins)
    Guard(link, settings).install()
    watcher = ImportWatcher(link, origins)
    watcher.install(report=bool(settings["clock"]))
    return watcher, clock
