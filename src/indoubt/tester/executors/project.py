"""The files of an agent's folder that may be part of the agent."""

import os
from collections.abc import Iterator
from pathlib import Path


def project_files(folder: Path, results: Path | None) -> Iterator[Path]:
    """Hidden files are left out, since `.env` holds real credentials; so are virtual environments and results."""
    seen = {folder.resolve(), results and results.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        kept = []
        for name in folders:
            place = Path(parent, name).resolve()
            if not (name.startswith(".") or name == "__pycache__" or place in seen or (place / "pyvenv.cfg").exists()):
                seen.add(place)
                kept.append(name)
        folders[:] = kept
        yield from (path for name in names if not name.startswith(".") and (path := Path(parent, name)).is_file())
