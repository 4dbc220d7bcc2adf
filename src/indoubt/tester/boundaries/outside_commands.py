"""The contract's own commands, such as `setup` and `list_effects`. They run outside the guard."""

import os
import subprocess
from pathlib import Path

from indoubt.tester.boundaries.base import RunContext
from indoubt.tester.errors import UnservedError

PATIENCE_SECONDS = 60


def run_in_view(context: RunContext, words: list[str]) -> bytes:
    """In the run's copy of the project, for a boundary that has asked for `opened_files`."""
    workspace = context.workspace
    workspace.note_write(workspace.workdir)  # no guard sees what the command changes
    first, *rest = context.helpers.resolve(words).command
    views = {word: workspace.in_view(word) for word in rest}
    rest = [word if views[word] == word else workspace.our_path(views[word]) for word in rest]
    return run_command([first, *rest], Path(workspace.our_path(workspace.workdir)), run_id=context.run_id)


def run_command(command: list[str], folder: Path, url: str = "", run_id: str = "") -> bytes:
    try:
        return subprocess.run(
            command,
            cwd=folder,
            env=outside_variables(url) | {"INDOUBT_RUN_ID": run_id},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        ending = f"exited {error.returncode}" if isinstance(error, subprocess.CalledProcessError) else "did not finish"
        raise UnservedError(f"the contract's command {Path(command[-1]).name} {ending}") from None


def outside_variables(url: str) -> dict[str, str]:
    return {**os.environ, "UPSTREAM_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
