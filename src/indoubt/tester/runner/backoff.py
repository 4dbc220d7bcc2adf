"""Makes an hour pass before a restart, for an agent that may not be on the virtual clock."""

import os
import time
from contextlib import suppress

from indoubt.tester.sandbox.workspace import SavedFile, Workspace

BACKOFF_SECONDS = 3600


def may_hold_time(files: list[SavedFile]) -> bool:
    now = time.time()
    signs = [b"SQLite format", *(b"%d" % (moment // 10_000) for moment in (now, now - 600))]
    signs += [time.strftime("%Y-%m-%d", convert(now)).encode() for convert in (time.gmtime, time.localtime)]
    return any(sign in file.content for file in files for sign in signs)


def age_files(workspace: Workspace) -> bool:
    """Make the run's files an hour older. False if one may hold a time inside it, which would still be recent."""
    files = workspace.save()
    if files is None or may_hold_time(files):
        return False
    for file in files:
        with suppress(FileNotFoundError):  # it was deleted
            os.utime(workspace.our_path(file.path), ns=(file.modified_ns - BACKOFF_SECONDS * 10**9,) * 2)
    return True
