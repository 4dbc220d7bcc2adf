"""Kills at local writes, a full disk and the loss of the machine, in any language."""

import shutil
import subprocess
import sys

import pytest
from support import CRASH_AFTER, ENVIRONMENT, REFUND, ROOT, indoubt, need

ONE_COPY = "overlap = false"
LOOKUP = REFUND + 'lookup = "GET /refunds"\n'
PROGRAMS = {
    "python": (
        "program.py",
        """
        import json, os, shutil, sqlite3
        for step in (1, 2, 2):
            with open("data/state.json", "w") as file:
                json.dump({"step": step}, file)
        with open("data/next", "w", buffering=1) as file:
            file.write("a\\n"); file.write("b\\n")
        os.replace("data/next", "data/state.json")
        os.makedirs("data/old", exist_ok=True); shutil.copy("data/state.json", "data/old/copy")
        os.truncate("data/state.json", 1); os.link("data/state.json", "data/link"); os.unlink("data/state.json")
        for name, mode in (("a", "DELETE"), ("b", "WAL"), ("c", "TRUNCATE")):
            database = sqlite3.connect(f"data/{name}.db")
            database.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE IF NOT EXISTS t (n UNIQUE)")
            for rows in ([1, 2], [2], [3]):
                with database:
                    database.executemany("INSERT OR IGNORE INTO t VALUES (?)", [(n,) for n in rows])
            database.close()
        """,
    ),
    "node": (
        "program.mjs",
        """
        import fs from "node:fs";
        fs.writeFileSync("data/state.json", "1");
        await fs.promises.writeFile("data/state.json", "2");
        await fs.promises.appendFile("data/log", "a");
        fs.copyFileSync("data/log", "data/next");
        await fs.promises.rename("data/next", "data/state.json");
        await new Promise(done => fs.createWriteStream("data/stream").end("x", done));
        fs.rmSync("data/log");
        """,
    ),
    "sh": (
        "program.sh",
        """
        echo 1 > data/cursor; echo 2 > data/cursor; touch data/cursor data/empty
        echo a | cat >> data/outbox
        cp data/outbox data/next && mv data/next data/cursor
        mkdir data/lock; rmdir data/lock; rm data/outbox
        """,
    ),
}
TORN = """
def save(text):
    with open("next" if SAFE else "state.json", "w") as file:
        file.write(text)
    if SAFE:
        os.replace("next", "state.json")
state = json.load(open("state.json")) if os.path.exists("state.json") else {}
save('{"tried": true}')
post(key="k")
"""
MARKER = """
if os.path.exists("sent"):
    sys.exit(say("unknown"))
with open("next", "w") as file:
    file.write("A-17"); file.flush()
    {sync_file}
os.rename("next", "sent")
{sync_folder}
post()
"""


@pytest.mark.parametrize("language", PROGRAMS)
@pytest.mark.slow
@pytest.mark.full_only("node", "sh")
def test_the_states_are_those_of_a_kill_at_every_system_call(project, tmp_path, language):
    need(language) if language != "python" else None
    name, source = PROGRAMS[language]
    steps = (
        f"python every_call.py report && {{ test -e began || {{ : > began; {language} {name}; }}; }} && python agent.py"
    )
    project.write("post(key='k')", tables=LOOKUP, command=["sh", "-c", steps], agent='ignore_writes = ["began"]')
    project.file(name, source)
    (project.folder / "data").mkdir()
    shutil.copy(ROOT / "tests" / "every_call.py", project.folder)
    shutil.copytree(project.folder, tmp_path / "reference")
    words = [sys.executable, "every_call.py", "states", language, name]
    traced = subprocess.run(
        words, cwd=tmp_path / "reference", env=ENVIRONMENT, capture_output=True, text=True, check=True
    )
    expected = set(traced.stdout.split())

    runs = project.runs("--faults", "crash")
    left = [[event["identity"]["order"] for event in events if event.get("role") == "lookup"] for _, events in runs]
    assert {state for states in left for state in states} == expected
    assert len(expected) > 10
    at_files = [states[1] for (faults, _), states in zip(runs, left, strict=True) if faults and "path" in faults[0]]
    if language == "sh":  # a database's empty commit, or another thread's write, may be tried once more
        assert len(at_files) == len(set(at_files))


def test_a_torn_file_is_a_crash_loop_and_a_rename_cures_it(project):
    torn = project.write("SAFE = False" + TORN, agent=ONE_COPY).check("--faults", "crash")
    (finding,) = torn["findings"]
    assert (finding["code"], torn.exit_code) == ("CRASH_LOOP", 1)
    assert finding["message"].endswith("at every restart the agent exited 1 with json.decoder.JSONDecodeError")
    assert finding["schedule"]["faults"] == [
        {"event": "file.write", "ordinal": 2, "kind": "crash", "phase": "before", "path": "state.json"}
    ]
    assert "rename it over the old one" in finding["fix"]
    told = indoubt("replay", finding["schedule_file"], cwd=project.root).stdout
    assert "worker-1  creates state.json" in told
    assert "FAULT: the worker is killed, just before that" in told
    assert project.write("SAFE = True" + TORN, agent=ONE_COPY).check("--faults", "crash")["verdict"] == "recovered"


def test_a_lock_that_goes_stale_is_no_crash_loop(project):
    source = """
    if os.path.exists("lock") and time.time() < float(open("lock").read()) + 600:
        sys.exit("another worker has the lock")
    open("next", "w").write(str(time.time())); os.rename("next", "lock")
    post(key="k")
    os.unlink("lock")
    """
    assert project.write(source, agent=ONE_COPY).check("--faults", "crash")["verdict"] == "recovered"


@pytest.mark.parametrize(
    ("is_stale", "stamp", "verdict"),
    [
        ('[ -n "$(find lock -mmin +10)" ]', "", "recovered"),
        ("false", "", "unrecoverable"),
        ("[ $(($(date +%s) - $(cat lock))) -gt 600 ]", "date +%s", "contained_failure"),
    ],
)
def test_a_lock_goes_stale_without_the_virtual_clock_too(project, is_stale, stamp, verdict):
    script = f"if [ -e lock ] && ! {is_stale}; then exit 1; fi; {stamp} > lock; python agent.py; rm lock"
    assert project.write("post(key='k')", command=["sh", "-c", script]).run(CRASH_AFTER)["verdict"] == verdict


def test_a_kill_between_two_commits_is_found_and_one_transaction_cures_it(project):
    source = """
    import sqlite3
    db = sqlite3.connect("jobs.db")
    db.executescript("CREATE TABLE IF NOT EXISTS seen (id); CREATE TABLE IF NOT EXISTS outbox (id)")
    if not db.execute("SELECT 1 FROM seen").fetchone():
        db.execute("INSERT INTO seen VALUES (1)")
        SAFE or db.commit()
        db.execute("INSERT INTO outbox VALUES (1)")
        db.commit()
    for row in db.execute("SELECT id FROM outbox").fetchall():
        post(key="k")
    """
    lost = project.write(f"\n    SAFE = False{source}", agent=ONE_COPY).check("--faults", "crash,disk_full")
    assert lost.codes == {"FALSE_SUCCESS"}
    assert "one SQLite transaction" in lost["findings"][0]["fix"]
    cured = project.write(f"\n    SAFE = True{source}", agent=ONE_COPY).check("--faults", "crash,disk_full")
    assert cured["verdict"] == "recovered"


def test_a_full_disk_fails_one_write_with_its_own_error(project):
    source = """
    import errno
    try:
        with open("note", "w") as file: file.write("x")
    except OSError as error:
        assert error.errno == errno.ENOSPC and os.path.getsize("note") == 0
        sys.exit(0)
    post(key="k")
    """
    result = project.write(source).run({"event": "file.write", "ordinal": 2, "kind": "disk_full"})
    assert result.codes == {"FALSE_SUCCESS"}


@pytest.mark.parametrize(
    ("sync_file", "sync_folder", "codes"),
    [
        ("", "", {"DUPLICATE_EFFECT"}),
        ("os.fsync(file.fileno())", "", {"DUPLICATE_EFFECT"}),
        ("os.fsync(file.fileno())", "os.fsync(os.open('.', os.O_RDONLY))", set()),
    ],
)
def test_the_loss_of_the_machine_takes_what_was_never_synced(project, sync_file, sync_folder, codes):
    source = MARKER.format(sync_file=sync_file, sync_folder=sync_folder)
    result = project.write(source, agent="machine_loss = true").check("--faults", "machine_loss")
    assert (result.codes, result["verdicts"]["inconclusive"]) == (codes, 0)
    assert result["runs"] > 3


def test_a_file_that_is_opened_with_o_sync_needs_no_fsync(project):
    source = """
    if os.path.exists("sent"): sys.exit(say("unknown"))
    os.write(os.open("sent", os.O_WRONLY | os.O_CREAT | os.O_SYNC), b"x")
    post()
    """
    result = project.write(source, agent="machine_loss = true").check("--faults", "machine_loss")
    assert (result.exit_code, result["runs"]) == (0, 5)


@pytest.mark.parametrize(
    ("pragmas", "codes"),
    [
        ("journal_mode = DELETE", set()),
        ("journal_mode = WAL", set()),
        ("journal_mode = WAL; PRAGMA synchronous = NORMAL", {"DUPLICATE_EFFECT"}),
    ],
)
def test_sqlite_keeps_the_commits_that_it_has_synced(project, pragmas, codes):
    source = f"""
    import sqlite3
    db = sqlite3.connect("jobs.db", isolation_level=None)
    db.executescript("PRAGMA {pragmas}; CREATE TABLE IF NOT EXISTS sent (id UNIQUE)")
    if db.execute("INSERT OR IGNORE INTO sent VALUES (1)").rowcount:
        post()
    else:
        say("unknown")
    """
    assert project.write(source, agent="machine_loss = true").check("--faults", "machine_loss").codes == codes


def test_a_temporary_name_is_no_part_of_a_faults_address(project):
    source = """
    import tempfile
    descriptor, name = tempfile.mkstemp(dir=".")
    os.write(descriptor, b"x"); os.rename(name, "state")
    post(key="k")
    """
    result = project.write(source).check("--faults", "crash,disk_full")
    assert (result["not_covered"], result["verdict"]) == (0, "recovered")
    assert result["fault_matrix"]["file.write crash before"] == {"recovered": 2}


def test_a_long_row_of_writes_is_cut_short_and_the_summary_says_so(project):
    source = "with open('big', 'wb', 0) as file:\n    for _ in range(100): file.write(b'x')\npost(key='k')"
    result = project.write(source).check("--faults", "crash")
    assert result["fault_matrix"]["file.write crash before"] == {"recovered": 16}
    assert "writes to big after 16 in a row" in result["gaps"]


@pytest.mark.slow
@pytest.mark.full_only
def test_too_many_files_are_no_pass_until_they_are_ignored(project):
    source = "os.makedirs('cache', exist_ok=True)\nfor n in range(2100): open(f'cache/{n}', 'w').close()\npost(key='k')"
    result = project.write(source).check("--faults", "reset")
    assert (result.exit_code, result.doubts.splitlines()[-1]) == (3, '  ignore_writes = ["cache/*"]')
    project.add_line("agent", 'ignore_writes = ["cache/*"]')
    assert "limit" not in project.check("--faults", "reset").doubts
