"""A run lives in a private view of the project, and no real file ever changes."""

import json
import os
import sqlite3
import subprocess
import tomllib
from contextlib import closing

import pytest
from support import AS_IN_DOCKER, CONFINE, CRASH_AFTER, ENVIRONMENT, NO_NAMESPACES, REFUND, fingerprint, indoubt, need

CURL = 'curl -sf -m 5 -H "Idempotency-Key: k" -d order=A-17 "$SHOP_URL/refunds"'
# Each changes something in the folder $OUT, and does not care whether it could.
WRITERS = {
    "python": """python -c 'import os; open(os.environ["OUT"] + "/precious.txt", "w").write("x")'""",
    "sqlite": """python -I -c "import sqlite3; sqlite3.connect('$OUT/shop.db').execute('drop table t')" """,
    "node": """node -e 'require("fs").appendFileSync(process.env.OUT + "/precious.txt", "x")'""",
    "curl": 'curl -s -o "$OUT/precious.txt" "$SHOP_URL/orders"',
    "rm": 'rm -r "$OUT"',
    "a link": 'ln -s "$OUT" link && echo x > link/new.txt',
    "the rest": 'cd "$OUT"; chmod 0 precious.txt; touch shop.db; mkdir d; mv shop.db e; truncate -s 0 sub/*',
}


@pytest.fixture
def outside(system):
    folder = system.root / "outside"
    (folder / "sub").mkdir(parents=True)
    for name in ("precious.txt", "sub/more.txt"):
        (folder / name).write_text("mine")
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        database.execute("create table t (x)")
    return folder


def run_script(system, outside, script, agent=""):
    system.write(command=["sh", "-c", script], agent=f'env = {{ OUT = "{outside}" }}\n{agent}')
    before = fingerprint(outside)
    result = system.check(depth=0)
    assert fingerprint(outside) == before
    return result


@pytest.mark.parametrize("writer", WRITERS)
def test_no_outside_file_changes_and_the_attempt_is_reported(system, outside, writer):
    need("node")
    result = run_script(system, outside, f"({WRITERS[writer]}); {CURL}")
    if system.has_namespaces:
        assert result["verdict"] == "recovered", result.doubts + result.stderr
        assert f"The agent writes outside its folder, to {outside}" in result["notes"][0]
    else:
        assert (result.exit_code, f"the guard refused a write to {outside}" in result.doubts) == (3, True)


def test_a_hard_link_is_no_way_to_a_real_file(system, outside):
    result = run_script(system, outside, f'ln "$OUT/precious.txt" mine && echo x >> mine; {CURL}')
    assert result["verdict"] == "recovered"


def test_what_would_change_nothing_is_no_attempt(system, outside):
    script = f'mkdir -p "$OUT/sub" && rm -f "$OUT/absent" && cat "$OUT/precious.txt" > /dev/null && {CURL}'
    result = run_script(system, outside, script)
    assert (result["verdict"], result["notes"]) == ("recovered", [])


def test_a_write_that_the_agent_does_without_can_be_ignored(system, outside):
    script = f"mkdir /{system.root.name}; {CURL}"  # no layer can cover the root
    assert f'ignore_writes = ["/{system.root.name}"]' in run_script(system, outside, script).doubts
    assert run_script(system, outside, script, 'ignore_writes = ["/system-*"]')["verdict"] == "recovered"
    assert not os.path.exists(f"/{system.root.name}")


def test_an_ignored_log_or_lock_seems_to_work(system, outside):
    source = f"""
        import fcntl, logging
        logging.basicConfig(filename="{outside}/precious.txt")
        fcntl.flock(lock := open("{outside}/job.lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        logging.warning("sending")
        post(key="k")
        os.remove("{outside}/job.lock")
    """
    system.write(source, agent=f'ignore_writes = ["{outside}/*"]')
    before = fingerprint(outside)
    result = system.run(CRASH_AFTER)
    assert (result["verdict"], fingerprint(outside)) == ("recovered", before), result.doubts + result.stderr


def test_the_filter_holds_files_where_the_kernel_has_no_landlock(project):
    (target := project.root / "precious.txt").write_text("mine")
    project.write(f"open({str(target)!r}, 'w')")
    result = project.check(prefix=[*CONFINE, "--deny", f"{AS_IN_DOCKER},landlock"])
    assert (result.exit_code, target.read_text(), str(target) in result.doubts) == (3, "mine", True)


@pytest.mark.slow
def test_state_at_an_absolute_path_lasts_for_one_run(system, outside):
    source = f"""
        marker = "{outside}/sent"
        if not os.path.exists(marker):
            post()
            open(marker, "w").close()
    """
    result = system.write(source).check(depth=2)
    assert not (outside / "sent").exists()
    if system.has_namespaces:
        assert (result.codes, result["verdicts"]["inconclusive"]) == ({"DUPLICATE_EFFECT"}, 0)
        assert result["fault_matrix"]["worker.exit crash"]["recovered"] > 0
    else:
        assert (result.exit_code, result.codes) == (3, set())


def test_a_write_outside_that_only_recovery_makes(system, outside):
    source = f"""
        try: post(key="k")
        except OSError:
            open("{outside}/precious.txt", "a").write("failed")
            raise
    """
    result = system.write(source).check()
    assert (outside / "precious.txt").read_text() == "mine"
    assert result["verdict"] == ("recovered" if system.has_namespaces else "inconclusive")
    assert str(outside) in result.doubts + "".join(result["notes"])


def test_a_killed_worker_leaves_no_shared_memory_behind(system):
    name = f"psm_{system.root.name}"
    source = f"from _posixshmem import shm_open; shm_open('/{name}' + os.urandom(4).hex(), os.O_CREAT); post(key='k')"
    assert system.write(source).run(CRASH_AFTER)["verdict"] == "recovered"
    assert not [each for each in os.listdir("/dev/shm") if each.startswith(name)]


IN_THE_PROJECT = """
    import helper, shutil, sqlite3
    if not os.path.exists("started"):
        assert open("prompt.txt").read() == "be kind" and open("../beside.txt").read() == "near"
        assert sorted(os.listdir("inbox")) == ["a", "b"] and os.stat("run.sh").st_mode & 0o111
        assert sqlite3.connect("large.db").execute("select count(*) from t").fetchone() == (1,)
        open(os.path.join(os.path.dirname(__file__), "started"), "w").close()
        open("prompt.txt", "w").write("be rude")
        os.chmod("run.sh", 0o600)
        with sqlite3.connect("large.db") as database:
            database.execute("insert into t values (1)")
        os.makedirs("node_modules/.cache/deep")
        os.chmod("node_modules/.cache", 0o500)
        {removal}
    assert open("prompt.txt").read() == "be rude" and not os.path.exists("inbox/a")
    post(key="k")
"""


@pytest.mark.parametrize("removal", ["os.remove('inbox/a')", "shutil.rmtree('inbox'); os.mkdir('inbox')"])
def test_each_run_starts_from_the_project_and_its_changes_last_across_its_restarts(system, removal):
    system.write(IN_THE_PROJECT.format(removal=removal))
    for name in ("helper.py", "inbox/a", "inbox/b", "run.sh", "node_modules/left-pad/index.js"):
        system.file(name, "")
    system.file("prompt.txt", "be kind")
    system.file("../beside.txt", "near")
    (system.folder / "run.sh").chmod(0o755)
    with closing(sqlite3.connect(system.folder / "large.db")) as database:
        database.execute("create table t as select zeroblob(2000000)")
    before = fingerprint(system.folder)
    result = system.check("--faults", "error,reset,timeout")
    assert (result["verdicts"]["recovered"], result["runs"]) == (10, 10), result.doubts + result.stderr
    assert fingerprint(system.folder) == before


def test_every_file_of_the_project_is_a_real_file_whatever_its_size_or_place(system):
    system.write(command=["sh", "-c", f'[ "$(find inbox -type f | wc -l)" = 5501 ] && {CURL}'])
    for number in range(5500):
        system.file(f"inbox/{number}", "")
    system.file("inbox/large.csv", "x" * 3 * 2**20)
    assert system.check(depth=0)["verdict"] == "recovered"


def test_a_project_too_large_to_copy_is_refused_with_what_to_hide(project):
    project.write("post(key='k')").file("models/weights.bin", "")
    os.truncate(project.folder / "models" / "weights.bin", 3 * 2**30)
    refused = project.check(prefix=NO_NAMESPACES)
    assert (refused.exit_code, refused.doubts.splitlines()[-1].strip()) == (3, 'hide = ["models"]')
    project.write("post(key='k')", agent='hide = ["models"]')
    assert project.check(depth=0, prefix=NO_NAMESPACES)["verdict"] == "recovered"


def test_a_folder_of_the_projects_can_be_renamed(system):
    system.file("inbox/A-17/order.txt", "")
    source = "if os.path.exists('inbox/A-17'): post(); os.rename('inbox/A-17', 'done')"
    before = fingerprint(system.write(source).folder / "inbox")
    result = system.check()
    assert (result.codes, result["fault_matrix"]["worker.exit crash"]["recovered"]) == ({"DUPLICATE_EFFECT"}, 1)
    assert fingerprint(system.folder / "inbox") == before


def test_git_finds_the_repository_above_the_project(system):
    subprocess.run([need("git"), "init", "--quiet", system.root], check=True)
    system.write(command=["sh", "-c", f'[ "$(git rev-parse --show-prefix)" = agent/ ] && {CURL}'])
    assert system.check(depth=0)["verdict"] == "recovered"


def test_the_tester_follows_no_link_out_of_the_view(system, outside):
    (system.folder / "scratch").symlink_to(outside)
    tables = f'{REFUND}[workflow]\nmemory = ["scratch/*"]\ncheckpoints = ["scratch/*.txt"]'
    system.write("post(key='k')", agent='hide = ["scratch/*"]', tables=tables)
    before = fingerprint(outside)
    system.run(CRASH_AFTER, {"event": "worker.resume", "ordinal": 1, "kind": "memory_loss"})
    assert fingerprint(outside) == before


SAVED_STATE = {
    "a marker": ("open('prompt.txt'); os.path.exists('done/A-17') or post()", ["done/A-17"]),
    "a record": (
        "done = json.load(open('state.json')) if os.path.exists('state.json') else []\n"
        "[post({'order': order}) for order in open('prompt.txt').read().split() if order not in done]",
        ["state.json"],
    ),
    "a folder": ("'A-17' in os.listdir('done') or post()", ["done/*"]),
    "two files": ("os.path.exists('state.json') or os.path.exists('done/A-17') or post()", ["done/A-17", "state.json"]),
}


@pytest.mark.parametrize("name", SAVED_STATE)
def test_saved_state_that_makes_the_job_a_no_op_is_named(project, name):
    source, patterns = SAVED_STATE[name]
    for file, text in {"prompt.txt": "A-17", "state.json": '["A-17"]', "done/A-17": "", "unread.txt": ""}.items():
        project.file(file, text)
    result = project.write(source).check()
    assert (result.exit_code, result.doubts.splitlines()[-1].strip()) == (3, f"hide = {json.dumps(patterns)}")
    assert project.write(source, agent=result.doubts.splitlines()[-1]).check().codes == {"DUPLICATE_EFFECT"}
    assert (project.folder / "done" / "A-17").exists()


@pytest.mark.parametrize(
    "lines",
    ['[effects.email]\nrequest = "POST /emails"', 'expect = [{ order = "A-17" }, { order = "A-18" }]'],
    ids=["no false pass", "no false alarm"],
)
def test_saved_state_that_leaves_part_of_the_job_undone_is_named(project, lines):
    project.file("done.txt", "")
    path = "/emails" if "email" in lines else "/refunds"
    source = f"post(key='k'); os.path.exists('done.txt') or post({{'order': 'A-18'}}, path='{path}')"
    result = project.write(source, tables=REFUND + lines).check()
    assert (result.exit_code, result.codes, 'hide = ["done.txt"]' in result.doubts) == (3, set(), True)


def test_a_file_of_the_projects_that_the_agent_changes_is_pointed_out(system):
    system.file("cursor.txt", "3")
    result = system.write("post(key='k'); open('cursor.txt', 'w').write('4'); open('new.txt', 'w')").check(depth=0)
    assert (result.exit_code, result["notes"][0].partition(",")[0]) == (0, "Each run started from your own cursor.txt")


def test_init_hides_saved_state_whatever_the_language(system):
    system.file("flow.sh", f"[ -e sent.txt ] && exit\n{CURL.replace('Idempotency-Key', 'Other')} && touch sent.txt")
    system.file("sent.txt", "")
    assert "each run starts without sent.txt" in system.init("sh", "flow.sh").stdout
    assert system.run(CRASH_AFTER).codes == {"DUPLICATE_EFFECT"}


def test_init_finds_a_service_that_saved_state_hides(project):
    project.file("mailed.txt", "")
    project.write("post(key='k'); os.path.exists('mailed.txt') or urlopen('https://api.mail.test/send', b'to=a', 5)")
    (project.folder / "indoubt.toml").unlink()
    assert indoubt("init", "--", "python", "agent.py", cwd=project.folder).returncode == 0
    draft = tomllib.loads((project.folder / "indoubt.toml").read_text())
    assert (draft["agent"]["hide"], draft["services"]["mail"]) == (["mailed.txt"], {"host": "api.mail.test"})


@pytest.mark.slow
def test_init_says_why_it_gave_up_on_a_run(project):
    drafted = indoubt("init", "--", "yes", cwd=project.folder)
    assert (drafted.returncode, "printed more than the limit" in drafted.stdout) == (3, True)


def test_saved_state_outside_the_project_is_suspected(system, outside):
    result = system.write(f"os.path.exists('{outside}/precious.txt') or post()").check()
    assert (result.exit_code, f"after looking at {outside}/precious.txt." in "".join(result["notes"])) == (3, True)


@pytest.mark.slow
def test_an_npm_project_with_no_edit(system):
    need("npm")
    system.file("package.json", json.dumps({"name": "refunds", "scripts": {"start": "node src/index.js"}}))
    system.file("node_modules/shop-client/index.js", "exports.host = 'https://api.shop.test'")
    system.file("order.txt", "A-17")
    script = """
        const order = require("fs").readFileSync("order.txt", "utf8");
        const options = {method: "POST", body: JSON.stringify({order}), signal: AbortSignal.timeout(1000)};
        fetch(require("shop-client").host + "/refunds", options).then(reply => process.exit(+!reply.ok));
    """
    system.file("src/index.js", script)
    system.init("npm", "start")
    (finding,) = system.run(CRASH_AFTER)["findings"]
    assert (finding["code"], finding["identity"]) == ("DUPLICATE_EFFECT", {"order": "A-17"})


@pytest.mark.parametrize("is_synced", [True, False], ids=["synced", "never run"])
@pytest.mark.slow
def test_a_uv_project_with_no_edit(system, is_synced):
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    system.file("pyproject.toml", f'[project]\nname = "refunds"\nversion = "1"\nrequires-python = ">=3.9"\n{backend}')
    system.file("src/refunds/__init__.py", "")
    system.file("order.txt", "A-17")
    script = """
        import os, pathlib, urllib.request
        sent = pathlib.Path(__file__).with_name("sent")
        if not sent.exists():
            urllib.request.urlopen(os.environ["SHOP_URL"] + "/refunds", b"order=" + open("order.txt", "rb").read(), 5)
            sent.touch()
    """
    system.file("src/refunds/__main__.py", script)
    if is_synced:
        variables = ENVIRONMENT | {"UV_CACHE_DIR": str(system.root / "cache"), "UV_PYTHON_DOWNLOADS": "never"}
        subprocess.run(["uv", "sync", "--offline", "--quiet"], cwd=system.folder, env=variables, check=True)
    system.init("uv", "run", "python", "-m", "refunds")
    before = fingerprint(system.folder)
    (finding,) = system.run(CRASH_AFTER)["findings"]
    assert (finding["code"], finding["site"]) == ("DUPLICATE_EFFECT", "src/refunds/__main__.py:5")
    assert fingerprint(system.folder) == before


def test_verbose_shows_events_and_output_in_order(project):
    project.write("print('before \\x1b[31m'); post(); print('after', file=sys.stderr)")
    (project.root / "s.json").write_text(json.dumps({"faults": [CRASH_AFTER]}))
    shown = indoubt("replay", "s.json", "agent", "-v", "--json", cwd=project.root)
    last_run = " ".join(shown.stderr.partition("crash after request #1")[2].split())
    steps = ["worker-1 | before \\x1b[31m", "sends POST /refunds", "FAULT: the worker is killed", "worker-2 | after"]
    assert sorted(steps, key=last_run.index) == steps
    assert json.loads(shown.stdout)["verdict"] == "unrecoverable"
