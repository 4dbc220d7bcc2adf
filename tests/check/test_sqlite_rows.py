"""Rows in the agent's own SQLite files, which are found with no word in the contract."""

import sqlite3
from contextlib import closing

import pytest
from support import REFUND

CREDIT = '[effects.credit]\ntable = "credits"\n'
ORM = """
import datetime, uuid
from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
class Base(DeclarativeBase): pass
class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int]
    status: Mapped[str]
class Payout(Base):
    __tablename__ = "payouts"
    id: Mapped[str] = mapped_column(primary_key=True, default=lambda: uuid.uuid4().hex)
    account_id: Mapped[int] = mapped_column(ForeignKey("accounts.id"))
    made: Mapped[datetime.datetime] = mapped_column(default=datetime.datetime.now)
with Session(create_engine("sqlite:///shop.db")) as session:
    if SAFE and not session.query(Account).filter_by(id=7, status="open").update({"status": "paid"}):
        sys.exit()
    session.get(Account, 7).balance -= 40
    session.add(Payout(account_id=7))
    session.commit()
"""


@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.slow
def test_an_orm_on_a_seeded_file_with_no_edit(project, is_safe):
    with closing(sqlite3.connect(project.folder / "shop.db")) as db:
        db.executescript("""
            CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INT, status TEXT);
            CREATE TABLE payouts (id TEXT PRIMARY KEY, account_id INT REFERENCES accounts, made TEXT);
            INSERT INTO accounts VALUES (7, 100, 'open'), (8, 100, 'open');
        """)
    assert set(project.draft(ORM.replace("SAFE", str(is_safe))).tables["effects"]) == {"accounts", "payouts"}
    result = project.check()
    twice = {"accounts(row=7, column=balance, by=-40)", "payouts(account_id=7)"}
    assert {each["message"].removesuffix(" was committed twice") for each in result["findings"]} == (
        set() if is_safe else twice
    )
    assert result.exit_code == (not is_safe)


@pytest.mark.parametrize("setting", ["journal_mode = DELETE", "journal_mode = WAL", "locking_mode = EXCLUSIVE"])
def test_each_commit_is_read_in_every_journal_mode(project, setting):
    source = f"""
    import sqlite3
    db = sqlite3.connect("app.db", isolation_level=None)
    db.executescript('''PRAGMA {setting}; CREATE TABLE credits (id INTEGER PRIMARY KEY, ticket UNIQUE, note);
        CREATE VIRTUAL TABLE words USING fts5(text); INSERT INTO words VALUES ('unjudged');
        INSERT INTO credits VALUES (NULL, 'A', x'ff'); BEGIN; INSERT INTO credits (ticket) VALUES ('B'); ROLLBACK;
        ALTER TABLE credits ADD cents DEFAULT 0; REPLACE INTO credits (ticket) VALUES ('A');
        INSERT INTO credits (ticket) VALUES ('C');''')
    """
    result = project.write(source, tables=CREDIT + 'identity = ["ticket"]').check(depth=0)
    told = [event.get("identity") for event in result.events() if event["event"] in ("row.write", "effect.undo")]
    assert (told, result["verdict"]) == ([{"ticket": "A"}, None, {"ticket": "A"}, {"ticket": "C"}], "recovered")


def test_a_row_that_is_missing_under_a_claim_of_success(project):
    source = """
    import sqlite3
    db = sqlite3.connect("app.db")
    if not os.path.exists("done"):
        open("done", "w").close()
        db.executescript("CREATE TABLE credits (ticket); INSERT INTO credits VALUES ('T')")
    """
    assert project.write(source, tables=CREDIT).check("--faults", "crash").codes == {"FALSE_SUCCESS"}


def test_a_seed_makes_a_file_once_and_the_project_keeps_none(system):
    system.file("seed.py", "import sqlite3; sqlite3.connect('app.db').execute('CREATE TABLE credits (ticket UNIQUE)')")
    source = "import sqlite3; sqlite3.connect('app.db').executescript('REPLACE INTO credits VALUES (1)')"
    result = system.write(source, tables=CREDIT + '[data]\nseed = ["python", "seed.py"]').check("--faults", "crash")
    assert (result["verdict"], (system.folder / "app.db").exists()) == ("recovered", False), result.doubts


def test_a_seed_that_fails_says_why(project):
    result = project.write(
        tables=REFUND + '[data]\nseed = ["python", "-c", "import sys; sys.exit(\'no luck\')"]'
    ).check()
    assert "data.seed: it exited 1\nno luck" in result.doubts
