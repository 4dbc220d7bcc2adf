"""An agent on a real, private PostgreSQL."""

import json
import signal
import subprocess
from pathlib import Path

import psycopg
import pytest
from support import BIN, ENVIRONMENT, PRELUDE, REFUND, graded_runs, need, need_server, processes_marked, wait_for

SERVER = '[postgres.db]\nenv = "DATABASE_URL"\n'
CREDIT = '[effects.credit]\ntable = "credits"\n'
SCHEMA = 'schema = ["schema.sql"]\n'
CONNECT = PRELUDE + "import psycopg\ndb = psycopg.connect(os.environ['DATABASE_URL'], autocommit=True)\n"
CHECK_THEN_INSERT = """
if not db.execute("SELECT 1 FROM credits WHERE ticket = 'T'").fetchall():
    db.execute("INSERT INTO credits (ticket) VALUES ('T') ON CONFLICT DO NOTHING")
"""


@pytest.fixture(autouse=True)
def _needs_postgres():
    need_server("postgres")


def write(project, source, schema="CREATE TABLE credits (id serial, ticket text)", tables=CREDIT, **options):
    project.file("schema.sql", schema)
    return project.write(source, tables=SERVER + SCHEMA + tables, prelude=CONNECT, **options)


def at(kind, event="database.commit", **more):
    return {"event": event, "ordinal": 1, "kind": kind, **more}


def rows(result):
    return [(event["route"], event.get("change", "insert")) for event in result.events("row.write")]


@pytest.mark.slow
def test_a_check_then_insert_race_is_found_and_a_unique_constraint_cures_it(project):
    (finding,) = write(project, CHECK_THEN_INSERT).check()["findings"]
    assert (finding["code"], finding["flaky"]) == ("DUPLICATE_EFFECT", False)
    assert [fault["kind"] for fault in finding["schedule"]["faults"]] == ["overlap"]
    assert "unique constraint" in finding["fix"]
    cured = write(project, CHECK_THEN_INSERT, "CREATE TABLE credits (ticket text UNIQUE)").check(depth=2)
    assert (cured["verdict"], cured["verdicts"]["inconclusive"]) in [("recovered", 0), ("contained_failure", 0)]
    waited = project.run(at("overlap"))
    assert [event.get("is_waiting", False) for event in waited.events("worker.pause")] == [False, True]
    assert waited.events()[-1]["time"] < 10


def test_only_what_commits_is_an_effect(project):
    source = """
    with db.transaction():
        db.execute("INSERT INTO credits (ticket) VALUES ('kept'), ('deleted')")
        with db.transaction(force_rollback=True):
            db.execute("INSERT INTO credits (ticket) VALUES ('savepoint')")
        db.execute("SET CONSTRAINTS ALL IMMEDIATE")
        db.execute("UPDATE credits SET ticket = 'changed' WHERE ticket = 'kept'")
        db.execute("DELETE FROM credits WHERE ticket = 'deleted'")
    with db.transaction(force_rollback=True):
        db.execute("INSERT INTO credits (ticket) VALUES ('rolled back')")
        db.execute("SET CONSTRAINTS ALL IMMEDIATE")
    with db.cursor().copy("COPY credits (ticket) FROM STDIN") as copy:
        copy.write_row(["copied"])
    with db.pipeline():
        db.cursor().executemany("INSERT INTO credits (ticket) VALUES (%s)", [["piped"]])
    db.execute("DO $$ BEGIN INSERT INTO credits (ticket) VALUES ('in a block'); END $$")
    db.execute("CREATE TABLE other (n int); INSERT INTO other VALUES (1); CREATE INDEX ON other (n); TRUNCATE other")
    """
    result = write(project, source, tables=CREDIT + 'identity = ["ticket"]').check(depth=0)
    tickets = [event["identity"]["ticket"] for event in result.events("row.write")]
    assert (tickets, result["verdict"]) == (["changed", "copied", "piped", "in a block"], "recovered"), result.doubts


@pytest.mark.parametrize(
    ("fault", "seen", "commits"),
    [
        (at("reset", phase="after"), "OperationalError", 1),
        (at("reset", phase="before"), "OperationalError", 0),
        (at("reset", "database.query", phase="before"), "OperationalError", 0),
        (at("serialization_failure"), "SerializationFailure", 0),
    ],
)
def test_a_fault_is_what_the_driver_and_the_database_show(project, fault, seen, commits):
    source = """
    db.execute("SET default_transaction_isolation = serializable")
    try:
        db.execute("INSERT INTO credits (ticket) VALUES ('T')")
    except psycopg.Error as error:
        again = psycopg.connect(os.environ["DATABASE_URL"])
        seen = type(error).__name__, *again.execute("SELECT count(*) FROM credits").fetchone()
        say("failed" if seen == EXPECTED else "unknown")
    """
    result = write(project, source.replace("EXPECTED", repr((seen, commits)))).run(fault)
    assert ([claim["status"] for claim in result.events("claim")], len(rows(result))) == (["failed"], commits)
    assert result.codes == ({"HIDDEN_COMMITTED_WORK"} if commits else set())


def test_read_committed_never_gets_a_serialization_failure(project):
    assert write(project, CHECK_THEN_INSERT).check("--faults", "serialization_failure")["runs"] == 1


@pytest.mark.slow
def test_a_value_that_is_moved_twice_in_a_seeded_table(project):
    project.file(
        "seed.py", CONNECT + "db.execute('INSERT INTO credits SELECT n, 100 FROM generate_series(1, 99999) n')"
    )
    source = """
    assert db.execute("SELECT min(cents) >= 20, count(*) FROM credits").fetchone() == (True, 99999)
    db.execute("UPDATE credits SET cents = cents - 40 WHERE id = 70000")
    """
    tables = CREDIT + '[data]\nseed = ["python", "seed.py"]'
    result = write(project, source, "CREATE TABLE credits (id int PRIMARY KEY, cents int)", tables).check()
    assert [each["message"] for each in result["findings"]] == [
        "credit(row=70000, column=cents, by=-40) was committed twice"
    ]
    assert not any("AssertionError" in remark["message"] for remark in result["remarks"])


def test_the_databases_clock_is_the_runs(project):
    source = """
    lease = db.execute("SELECT now() + '1 hour', CURRENT_TIMESTAMP(3), 'current_date'").fetchone()
    time.sleep(3601)
    assert db.execute("SELECT %s < least(now(), clock_timestamp(), CURRENT_TIMESTAMP)", lease[:1]).fetchone()[0]
    assert abs(db.execute("SELECT now()").fetchone()[0].timestamp() - time.time()) < 60 and lease[2] == "current_date"
    db.execute("INSERT INTO credits (ticket) VALUES ('T')")
    """
    result = write(project, source).check(depth=0)
    assert result["verdict"] == "recovered", result.doubts + result.stderr


@pytest.mark.slow
@pytest.mark.full_only
def test_savepoints_and_pruning_give_the_verdicts_of_whole_runs(project):
    source = """
    db.execute("CREATE TABLE IF NOT EXISTS steps (n int)")
    if not db.execute("SELECT 1 FROM steps").fetchall():
        db.execute("INSERT INTO credits (ticket) VALUES ('T')")
        db.execute("INSERT INTO steps VALUES (1)")
    """
    write(project, source, tables=CREDIT + '[data]\nstate = ["steps"]')
    verdicts = []
    for words in (["--cold"], []):
        result = project.check("--faults", "crash", "--shard", "1/1", *words, depth=2)
        runs = graded_runs(project.root / ".indoubt")
        verdicts.append({json.dumps(run["schedule"]["faults"]): run["verdict"] for run in runs})
    assert verdicts[1].items() < verdicts[0].items()
    assert (result["skipped"]["same_state"] > 0, len(verdicts[1]) > 12) == (True, True)


@pytest.mark.slow
def test_a_table_that_nobody_declared_and_that_is_written_twice_is_no_pass(project):
    source = """db.execute("INSERT INTO credits (ticket) VALUES ('T')"); post(key="k")"""
    result = write(project, source, tables=REFUND).run(at("crash", phase="after"))
    assert (result.exit_code, 'state = ["credits"]' in result.doubts, 'table = "credits"' in result.doubts) == (3, 1, 1)
    write(project, source, tables=REFUND + '[data]\nstate = ["CREDITS"]')
    assert project.run(at("crash", phase="after"))["verdict"] == "recovered"


@pytest.mark.slow
def test_no_connection_reaches_the_real_server_at_the_agents_address(system, cluster):
    def count_sessions():
        with psycopg.connect(cluster.url("postgres"), autocommit=True) as own:
            return own.execute("SELECT sessions FROM pg_stat_database WHERE datname = %s", [name]).fetchone()[0]

    url = cluster.new_database()
    name = url.rpartition("/")[2]
    source = f"""
    import psycopg
    with psycopg.connect({url!r}) as db:
        db.execute("CREATE TABLE IF NOT EXISTS credits (ticket text); INSERT INTO credits VALUES ('T')")
    """
    system.write(source)
    (system.folder / "indoubt.toml").unlink()
    system.init("python", "agent.py")
    assert (system.check().codes, count_sessions()) == ({"DUPLICATE_EFFECT"}, 0)
    subprocess.run([BIN / "python", "agent.py"], cwd=system.folder, check=True)
    wait_for(count_sessions)


@pytest.mark.parametrize(
    ("dotenv", "arguments"),
    [
        ("DATABASE_URL=postgres://app:secret@db.shop.test:6000/shop?sslmode=verify-full", "os.environ['DATABASE_URL']"),
        ("", "'dbname=shop'"),
        ("", "host='localhost', user='app', sslmode='require'"),
        ("", "host=os.environ['DB_HOST'], port=os.environ['DB_PORT'], password=os.environ['DB_PASSWORD']"),
    ],
    ids=[".env, with TLS", "a socket", "TLS on localhost", "several variables"],
)
@pytest.mark.slow
def test_init_finds_the_database_and_its_schema(project, dotenv, arguments):
    project.file(".env", dotenv)
    project.file("db/schema.sql", "CREATE TABLE credits (ticket text); CREATE TABLE job_locks (name text);")
    source = f"""
    import dotenv, psycopg
    dotenv.load_dotenv(override=True)
    with psycopg.connect({arguments}) as db:
        db.execute("INSERT INTO job_locks VALUES ('x'); INSERT INTO credits VALUES ('T')")
    """
    drafted = project.draft(source)
    assert drafted.returncode == 0, drafted.stdout
    assert drafted.tables["effects"] == {"credits": {"table": "credits", "identity": ["ticket"]}}
    assert (drafted.tables["data"], "does not judge them: job_locks" in drafted.words) == (
        {"state": ["job_locks"]},
        True,
    )
    assert "secret" not in (project.folder / "indoubt.toml").read_text()


@pytest.mark.slow
def test_nodes_driver(project):
    project.file("package.json", json.dumps({"dependencies": {"pg": "8.23.1"}}))
    subprocess.run([need("npm"), "install", "--silent", "--ignore-scripts"], cwd=project.folder, check=True)
    source = """
    import pg from "pg";
    const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
    await pool.query("CREATE TABLE IF NOT EXISTS credits (id serial PRIMARY KEY, ticket text UNIQUE)");
    await pool.query("INSERT INTO credits (ticket) VALUES ($1) ON CONFLICT DO NOTHING", ["T"]);
    await pool.end();
    """
    project.file("agent.mjs", source)
    assert project.draft("", "node", "agent.mjs").returncode == 0
    assert project.check().exit_code == 0
    project.file("agent.mjs", source.replace(" UNIQUE", ""))
    assert project.check("--faults", "reset").codes == {"DUPLICATE_EFFECT"}


def test_a_schema_that_fails_names_its_file_its_line_and_the_servers_words(project):
    result = write(project, CHECK_THEN_INSERT, "CREATE TABLE a (n int);\n\nCREATE TABLE b (n nonsense);").check()
    assert 'postgres.db.schema: schema.sql:3: ERROR:  type "nonsense" does not exist' in result.doubts
    dump = "\ufeffCREATE TABLE credits (ticket text);\r\nALTER TABLE credits OWNER TO app;\r\n"
    assert write(project, CHECK_THEN_INSERT, dump).check(depth=0)["verdict"] == "recovered"


def test_the_server_can_neither_write_outside_nor_connect(system, listener):
    outside = system.root / "outside"
    outside.mkdir(0o777)
    outside.chmod(0o777)
    source = f"""
    for sql in ["COPY credits TO '{outside}/file'", "COPY credits TO PROGRAM '{need("curl")} -s {listener.url}'"]:
        try: db.execute(sql)
        except psycopg.Error: continue
        sys.exit(sql)
    """
    result = write(system, source + CHECK_THEN_INSERT.replace("\n", "\n    ")).check(depth=0)
    assert (result["verdict"], listener.visits, list(outside.iterdir())) == ("recovered", 0, []), result.doubts


@pytest.mark.slow
def test_a_killed_check_leaves_no_server_and_no_folder(project):
    def find_folder():
        keepers = (pid for pid in processes_marked(str(project.root)) if b"keeper" in read(f"/proc/{pid}/cmdline"))
        folders = (Path(read(f"/proc/{pid}/cmdline").split(b"\0")[-2].decode()) for pid in keepers)
        return next((folder for folder in folders if read(folder / "data" / "postmaster.pid").count(b"ready")), None)

    def read(path):
        try:
            return Path(path).read_bytes()
        except OSError:
            return b""

    project.write("db.execute('SELECT pg_sleep(600)')", tables=SERVER + CREDIT, prelude=CONNECT)
    with subprocess.Popen(
        [BIN / "indoubt", "check"], cwd=project.folder, env=ENVIRONMENT | {"MARK": str(project.root)}
    ) as check:
        folder = wait_for(find_folder)
        server = int(read(folder / "data" / "postmaster.pid").split()[0])
        check.send_signal(signal.SIGKILL)
    wait_for(lambda: not (folder.parent.exists() or Path(f"/proc/{server}").exists()))


@pytest.mark.parametrize("url", ["os.environ['DATABASE_URL']", "'app.db'"], ids=["postgres", "sqlite"])
@pytest.mark.slow
@pytest.mark.full_only("sqlite")
def test_the_transactional_effect_recovers_from_every_two_faults(project, url, full):
    source = f"""
    import indoubt, psycopg, sqlite3
    def refund(db, order):
        db.execute("CREATE TABLE IF NOT EXISTS credits (ticket text)")
        db.execute("INSERT INTO credits VALUES ('T')")
    for attempt in range(3):
        try:
            db = (psycopg if "://" in {url} else sqlite3).connect({url})
            indoubt.Ledger({url}).transactional(key="refund:{{order}}")(refund)(db, "T")
            break
        except (psycopg.OperationalError, sqlite3.OperationalError, indoubt.StoreError):
            time.sleep(1)
    """
    result = project.write(source, tables=SERVER + CREDIT).check(*(() if full else ("--max-runs", 90)), depth=2)
    assert result["verdicts"]["recovered"] == result["runs"] > 40, result["findings"] or result["remarks"]
    print(result["runs"], "runs, and", result["left_out"], "left out")
