from contextlib import closing

import pytest
from hypothesis import settings
from support import Listener, Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def listener():
    with closing(Listener()) as server:
        yield server
