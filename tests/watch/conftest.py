from contextlib import closing

import pytest
from watching import Desk


@pytest.fixture(params=["plain", "sealed", "sqlite", "postgres"])
def desk(request, tmp_path):
    """One set of rules: each test runs on every kind of receipt store."""
    if request.param == "postgres":
        location = request.getfixturevalue("cluster").new_database()
    else:
        location = str(tmp_path / ("effects.db" if request.param == "sqlite" else "receipts.jsonl"))
    desk = Desk(request.param, location, tmp_path)
    with closing(desk.receipt_store):
        yield desk
