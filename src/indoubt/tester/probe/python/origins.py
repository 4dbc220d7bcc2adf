"""Tells the user's code from libraries. Only libraries may be loaded ahead of a fork."""

from __future__ import annotations

import os
import sys

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


class Origins:
    def __init__(self, entry_packages: list[str]) -> None:
        probe = os.path.dirname(os.path.dirname(__file__))
        self._library_roots = (os.path.dirname(os.__file__) + os.sep, probe + os.sep)
        self._users_packages = set(entry_packages) | _installed_from_source()
        self._known: dict[str, bool] = {}

    def add_users_package(self, name: str) -> None:
        self._users_packages.add(name)
        self._known.clear()

    def is_users(self, path: str) -> bool:
        if path not in self._known:
            self._known[path] = self._classify(path)
        return self._known[path]

    def _classify(self, path: str) -> bool:
        parts = path.split(os.sep)
        for index, part in enumerate(parts[:-1]):
            if part in _PACKAGE_FOLDERS:
                package = parts[index + 1].partition(".")[0]
                return package != "indoubt" and package in self._users_packages
        if path.startswith(self._library_roots) or not os.path.isfile(path):
            return False
        ledger = getattr(sys.modules.get("indoubt"), "__path__", ())
        return not path.startswith(tuple(folder + os.sep for folder in ledger))


def _installed_from_source() -> set[str]:
    """Top-level names that came from `pip install .` or a repository, and so are the user's own."""
    names = set()
    for folder in sys.path:
        if os.path.basename(folder) not in _PACKAGE_FOLDERS or not os.path.isdir(folder):
            continue
        for entry in os.listdir(folder):
            info = os.path.join(folder, entry)
            # conda's packages name their build folder in the same way.
            if (
                entry.endswith(".dist-info")
                and os.path.exists(os.path.join(info, "direct_url.json"))
                and "conda" not in _read(info, "INSTALLER")
            ):
                for line in _read(info, "RECORD").splitlines():
                    names.add(line.partition("/")[0].partition(".")[0])
    return names


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), encoding="utf-8") as file:
            return file.read()
    except OSError:
        return ""
