import os
import signal
import tempfile
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import settings
from ledgers import audit
from postgres import Cluster, find_binaries
from support import Listener, Project, System, missing, need, need_namespaces

from indoubt import Ledger

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and every command under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(
    params=[
        "namespaces, user",  # a laptop
        "no namespaces, root",  # a container
        pytest.param("namespaces, root", marks=pytest.mark.full_only),
        pytest.param("no namespaces, user", marks=pytest.mark.full_only),
    ]
)
def system(request):
    has_namespaces, is_root = request.param.startswith("namespaces"), request.param.endswith("root")
    if is_root and os.getuid() != 0:
        pytest.skip("only root can check as root")
    if has_namespaces:
        need_namespaces()
    with tempfile.TemporaryDirectory(prefix="system-") as root:  # pytest's own folders are closed to other users
        yield System(Path(root).resolve(), has_namespaces=has_namespaces, is_root=is_root)


@pytest.fixture
def listener():
    with closing(Listener()) as server:
        yield server


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run soaks, races and example checks at their full size")


def is_full_only(item):
    for mark in item.iter_markers("full_only"):
        if not mark.args or any(fnmatchcase(item.callspec.id, pattern) for pattern in mark.args):
            return True
    return False


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        left_out = dict.fromkeys(filter(is_full_only, items))
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def cluster():
    if not find_binaries():
        missing("PostgreSQL is not installed")
    with closing(Cluster()) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "effects.db")
    return request.getfixturevalue("cluster").new_database()


@pytest.fixture
def server(location):
    from servers import ServerThread

    with closing(ServerThread(location)) as running:
        yield running
        assert audit(running.service.ledger) == []


@pytest.fixture(params=["sqlite", "postgres", "server"])
def any_ledger(request, tmp_path):
    """A client of the server must behave as one that holds the database."""
    from servers import ServerThread

    location = request.getfixturevalue("cluster").new_database() if request.param == "postgres" else tmp_path / "e.db"
    with ExitStack() as stack:
        opened = local = stack.enter_context(Ledger(location))
        if request.param == "server":
            running = stack.enter_context(closing(ServerThread(location)))
            opened = stack.enter_context(Ledger(running.url, token=running.token("admin")))
            opened.server = running
        yield opened
        assert audit(local) == []


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=need("chromium"), args=quiet)


@pytest.fixture
def ledger(location):
    """Whatever a test does through it, the independent audit must agree."""
    with Ledger(location) as opened:
        yield opened
        assert audit(opened) == []
