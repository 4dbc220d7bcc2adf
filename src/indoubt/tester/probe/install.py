"""Switches the probe on in this interpreter. Each part is imported only if it is wanted."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from . import certificates, servers
from .guard import Guard
from .hooks import after_import
from .imports import ImportWatcher
from .link import Link, read_settings
from .origins import Origins
from .sites import report_call_sites

if TYPE_CHECKING:
    from .clock import Clock


def install() -> tuple[ImportWatcher, Clock | None]:
    settings = read_settings()
    link = Link(settings["link"])
    origins = Origins(settings["entry_packages"])
    # Last, so that it hides nothing. A run's own folder is empty, and `uvicorn app:api` must still find its app.
    sys.path.append(settings["project"])
    clock = None
    if settings["clock"]:
        from .clock import Clock
        from .waits import virtualise_waits

        clock = Clock(settings["clock"], link)
        clock.replace_readings()
        virtualise_waits(clock)
        after_import("ssl", lambda ssl: certificates.defer_certificate_loading(ssl, settings["hosts"]))
        after_import("uvicorn.server", servers.stop_ticking)
    if clock or not settings["isolated"] or settings["local_ports"]:
        after_import("uvloop", servers.use_standard_loop)
    _install_boundaries(settings, link, origins)
    report_call_sites(link, origins)
    Guard(link, settings).install()
    watcher = ImportWatcher(link, origins)
    watcher.install(report=bool(settings["clock"]))
    return watcher, clock


def _install_boundaries(settings: dict[str, Any], link: Link, origins: Origins) -> None:
    if settings["authority"]:
        after_import("ssl", lambda ssl: certificates.trust_authority(ssl, settings["authority"]))
    if settings["hosts_port"] or settings["local_ports"]:
        from .detours import install_detours

        install_detours(settings["hosts"], settings["hosts_port"], settings["local_ports"])
    if settings["stdio_servers"] or settings["discovers"]:
        from .stdio_servers import intercept_servers

        details = settings["stdio_servers"], settings["relay"], settings["discovers"]
        after_import("subprocess", lambda subprocess: intercept_servers(subprocess, *details))
    if settings["functions"] or settings["observes"]:
        from .frameworks import observe_frameworks
        from .functions import Functions

        functions = Functions(settings["functions"], settings["calls"], link, origins)
        functions.install()
        observe_frameworks(settings["observes"], settings["calls"], functions)
