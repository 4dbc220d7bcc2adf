"""Contracts and saved schedules as tests.

Every pytest run loads this file, so it loads nothing else until needed. pytest reads each of its names, which would
resolve a lazy import.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from indoubt.history.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("indoubt").addoption("--indoubt-depth", type=int, default=2, help="most faults in a run")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.name == "indoubt.toml" or file_path.name.endswith(".schedule.json"):
        return CheckFile.from_parent(parent, path=file_path)
    return None


@pytest.fixture
def indoubt_check(tmp_path: Path) -> "Callable[..., Report]":  # noqa: UP037
    """`indoubt.check`, with its results in the test's own folder."""
    from functools import partial

    from indoubt.api import check

    return partial(check, out=tmp_path / "indoubt")


class CheckFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield CheckItem.from_parent(self, name="check" if self.path.suffix == ".toml" else "replay")


class CheckItem(pytest.Item):
    def runtest(self) -> None:
        import hashlib

        from indoubt.api import check, check_and_save, prepare_replay
        from indoubt.common.inputs import InputError
        from indoubt.reports.terminal import render_plain
        from indoubt.tester.options import Options

        # A folder for each, so that xdist's workers never write the same file.
        out = (
            self.config.rootpath
            / ".indoubt"
            / f"{self.path.parent.name}-{hashlib.sha256(self.nodeid.encode()).hexdigest()[:6]}"
        )
        try:
            if self.name == "check":
                report = check(self.path, depth=self.config.getoption("indoubt_depth"), out=out)
            else:
                beside = self.path.with_name("indoubt.toml")
                report = check_and_save(*prepare_replay(self.path, beside if beside.exists() else None, Options()), out)
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if not report.passed:
            pytest.fail(render_plain(report), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"indoubt {self.name} {self.path.parent.name}/{self.path.name}"

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        return str(excinfo.value) if isinstance(excinfo.value, pytest.fail.Exception) else super().repr_failure(excinfo)
