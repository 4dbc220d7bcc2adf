"""Switches the probe on in this interpreter. Each part is imported only if it is wanted."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from ..protocol import SETTINGS_VARIABLE, VERSION, Hello, Settings, decode
from . import certificates, servers
from .hooks import after_import
from .imports import ImportWatcher, keep_no_bytecode_of_users
from .link import Link
from .origins import Origins
from .sites import report_call_sites
from .stdio_servers import intercept_servers

if TYPE_CHECKING:
    from .clock import Clock


def install(*, is_worker: bool = True) -> tuple[Link, ImportWatcher, Clock | None]:
    settings: Settings = decode(os.environ[SETTINGS_VARIABLE])
    link = Link(settings.folder, is_worker=is_worker)
    link.note(Hello(VERSION))
    origins = Origins(settings.entry_packages)
    import_from_the_view(settings)
    keep_no_bytecode_of_users(origins)
    clock = None
    if settings.has_clock:
        from .clock import Clock
        from .stand_ins import connect_directly
        from .waits import virtualise_waits

        clock = Clock(os.path.join(settings.folder, "clock"), link)
        clock.replace_readings()
        virtualise_waits(clock)
        if settings.connect_call is not None:
            connect_directly(settings.connect_call, settings.stand_in_ports)
        after_import("ssl", lambda ssl: certificates.defer_certificate_loading(ssl, settings.hosts))
        after_import("uvicorn.server", servers.stop_ticking)
        after_import("uvloop", servers.use_standard_loop)
    _install_boundaries(settings, link, origins)
    report_call_sites(link, origins)
    watcher = ImportWatcher(link, origins)
    if settings.has_clock:
        watcher.install()
    return link, watcher, clock


def import_from_the_view(settings: Settings) -> None:
    """An editable install names the project's real folder, where a module could not write beside itself."""
    for index, entry in enumerate(sys.path):
        is_library = entry.startswith((sys.prefix + os.sep, sys.base_prefix + os.sep))
        if (entry + os.sep).startswith(settings.project + os.sep) and not is_library:
            sys.path[index] = settings.workdir + entry[len(settings.project) :]
    sys.path.append(settings.workdir)  # last, so that it hides nothing


def _install_boundaries(settings: Settings, link: Link, origins: Origins) -> None:
    if authority := settings.authority:
        after_import("ssl", lambda ssl: certificates.trust_authority(ssl, authority))
    after_import("subprocess", lambda subprocess: intercept_servers(subprocess, settings, link))
    if settings.functions or settings.framework_hooks:
        from .frameworks import observe_frameworks
        from .functions import Functions

        functions = Functions(settings.functions, link, origins)
        functions.install()
        observe_frameworks(settings.framework_hooks, link, functions)
