"""How a check's sandboxes are made, and what of the machine's files is private in them."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from indoubt.tester.net.endpoints import Endpoint
from indoubt.tester.sandbox.attempts import MovedFolder, RefusedWrite
from indoubt.tester.sandbox.paths import is_within
from indoubt.tester.sandbox.project_copy import CopyPlan, plan_copy

MAX_PRIVATE_PLACES = 32


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """With namespaces, a folder is made private by an overlay. Without them, only the project can be: by a copy."""

    scratch: Path
    project: str
    endpoints: tuple[Endpoint, ...] = ()
    allowed_sockets: tuple[str, ...] = ()
    own_ports: frozenset[int] = frozenset()  # on which the agent and its MCP servers are to listen
    ignored_writes: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # patterns of what no run starts with
    has_namespaces: bool = True
    has_filter: bool = True
    copies_project: bool = False
    traces_reads: bool = False
    outside_layers: tuple[str, ...] = ()
    refused_layers: tuple[str, ...] = ()  # over which the kernel would mount no overlay
    must_copy: tuple[str, ...] = ()  # though it is among the dependencies, or beside the project

    @property
    def overlays(self) -> list[str]:
        return [*self.outside_layers] if self.copies_project else [*self.outside_layers, self.project]

    @cached_property
    def copy_plan(self) -> CopyPlan:
        hidden = {str(path) for pattern in self.hidden for path in Path(self.project).glob(pattern)}
        return plan_copy(self.project, self.must_copy, {str(self.scratch), *hidden})

    def made_private(self, write: RefusedWrite | MovedFolder) -> SandboxSpec | None:
        """The spec under which this write would work and be harmless, if there is one."""
        if isinstance(write, MovedFolder):
            return None if self.copies_project else replace(self, copies_project=True)
        if len(self.outside_layers) + len(self.must_copy) >= MAX_PRIVATE_PLACES or not _is_ordinary(write.path):
            return None
        is_in_project = is_within(write.path, self.project)
        if self.copies_project and (is_in_project or (write.is_through_view and not self.has_namespaces)):
            # If it has its copy already, the agent has gone round that by an absolute path.
            if write.path in self.must_copy or self.copy_plan.holds(write.path):
                return None
            return replace(self, must_copy=(*self.must_copy, write.path))
        folder = _folder_to_overlay(write.path) if self.has_namespaces and not is_in_project else None
        if (
            folder is None
            or folder in self.refused_layers
            or any(is_within(folder, layer) for layer in self.outside_layers)
        ):
            return None
        apart = [layer for layer in self.outside_layers if not is_within(layer, folder)]
        return replace(self, outside_layers=(*apart, folder))

    def without_overlay_for(self, write: RefusedWrite | MovedFolder) -> SandboxSpec:
        return replace(self, refused_layers=(*self.refused_layers, _folder_to_overlay(write.path) or ""))


def can_overlay(folder: str) -> bool:
    """An overlay would hide the mounts beneath it, and one over the root would not be seen."""
    return folder != "/" and not any(point.startswith(folder + os.sep) for point in _mount_points())


def is_own(path: str) -> bool:
    """In a user namespace, the kernel copies into an overlay only what has our own user and group."""
    status = os.stat(path)
    return os.getuid() == 0 or (status.st_uid, status.st_gid) == (os.getuid(), os.getgid())


def _folder_to_overlay(path: str) -> str | None:
    """The highest that will do, so that the agent's next write most likely needs no other."""
    folder = os.path.dirname(path)
    if os.path.exists(path) and not is_own(path):
        return None
    if not os.access(path if os.path.isfile(path) else folder, os.W_OK) or not can_overlay(folder):
        return None
    while is_own(folder) and folder not in _mount_points() and can_overlay(os.path.dirname(folder)):
        folder = os.path.dirname(folder)
    return folder


def _is_ordinary(path: str) -> bool:
    """No layer can stand in for a device, a pipe or one of the kernel's own files."""
    is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return not is_special and not path.startswith(("/proc/", "/sys/"))


def _mount_points() -> list[str]:
    rows = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    return [re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), row.split()[4]) for row in rows]
