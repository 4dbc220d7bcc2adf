"""Nothing in memory survives a restart, and a fork behaves as a new interpreter would."""

import subprocess
import sys

import pytest
from support import CRASH_AFTER, PRELUDE, REFUND, Project, need

READS_ORDER = "import os\nORDER, PID = os.environ.get('ORDER', 'unset'), os.getpid()"

# Only after a restart, since the clean runs would switch forking off if they saw it make a difference.
WARM_PRELUDE = f"""{PRELUDE}
is_restart = os.path.exists("started"); open("started", "w").close()
is_warm = lambda *libraries: is_restart and all(each.PID != os.getpid() for each in libraries)
"""


def make_environment(folder, python=sys.executable, **libraries):
    """A virtual environment without indoubt, holding these modules as its libraries."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for name, source in libraries.items():
        (packages / f"{name}.py").write_text(source)
    return str(folder / "bin" / "python")


def test_a_restarted_worker_keeps_nothing_in_memory_and_all_its_files(project):
    project.write("""
        import builtins, urllib.request
        marks = [hasattr(holder, "mark") for holder in (builtins, urllib.request, sys)] + ["MARK" in os.environ]
        builtins.mark = urllib.request.mark = sys.mark = os.environ["MARK"] = "set"
        had_file = os.path.exists(os.path.expanduser("~/mark"))
        open(os.path.expanduser("~/mark"), "w").close()
        post({"order": "A-17"}, key="k")
        post({"order": f"{any(marks)} {had_file}"}, path="/seen")
    """)
    result = project.run({**CRASH_AFTER, "route": "POST /refunds"}, words=["--keep-payloads"])
    assert result["workers"] == "forked"
    assert [event["signal"] for event in result.events("worker.kill")] == [9]
    assert len({event["pid"] for event in result.events("worker.start")}) == 2
    assert result.events("http.request")[-1]["payload"] == {"order": "False True"}


@pytest.mark.parametrize(
    "key",
    [
        "str(hash('A-17'))",
        "str(os.getpid())",
        "time.strftime('%Y-%m-%d')",
        "str(int(time.time()))",
        "str(__import__('random').random())",
        "__import__('uuid').uuid4().hex",
        "__import__('helper').KEY",
    ],
)
def test_a_key_that_changes_with_the_process_is_caught(project, key):
    project.file("helper.py", "import uuid\nKEY = uuid.uuid4().hex")
    assert project.write(f"post(key={key})").run(CRASH_AFTER).codes == {"DUPLICATE_EFFECT"}


@pytest.mark.parametrize(
    ("library", "workers"),
    [
        ("import uuid\nSESSION = uuid.uuid4().hex\nkey = lambda: SESSION", "fresh"),
        ("import random\ngenerator = random.Random()\nkey = lambda: str(generator.random())", "forked"),
    ],
)
def test_randomness_that_a_library_draws_on_import_is_not_shared(project, library, workers):
    python = make_environment(project.root / "venv", vendor=library)
    result = project.write("import vendor\npost(key=vendor.key())", command=[python, "agent.py"]).run(CRASH_AFTER)
    assert (result.codes, result["workers"]) == ({"DUPLICATE_EFFECT"}, workers)


def last_payload(project, *faults):
    result = project.run(*faults, words=["--keep-payloads"])
    assert result["workers"] == "forked", result["notes"]
    return result.events("http.request")[-1]["payload"], " ".join(result["notes"])


def test_a_library_sees_variables_that_the_agent_set_before_importing_it_and_still_loads_once(project):
    python = make_environment(project.root / "venv", vendor=READS_ORDER, later="import os, vendor\nPID = os.getpid()")
    source = """
        was_unset = "ORDER" not in os.environ
        os.environ["ORDER"] = "A-17"
        import vendor, later
        post(key="k")
        post({"order": vendor.ORDER, "was_unset": was_unset, "is_warm": is_warm(vendor, later)}, path="/seen")
    """
    project.write(source, command=[python, "agent.py"], prelude=WARM_PRELUDE)
    assert last_payload(project, CRASH_AFTER) == ({"order": "A-17", "was_unset": True, "is_warm": True}, "")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_library_whose_variable_differs_after_a_restart_loads_in_each_worker(project, is_wrapped):
    python = make_environment(project.root / "venv", vendor=READS_ORDER)
    choose = "os.environ['ORDER'] = 'again' if os.path.exists('mark') else 'first'"
    project.file("run.sh", f"[ -e mark ] && export ORDER=again\n{python} agent.py")
    source = f"{'' if is_wrapped else choose}\nimport vendor\nopen('mark', 'w')\npost(key='k')\n"
    source += "post({'order': vendor.ORDER}, path='/seen')"
    project.write(source, command=["sh", "run.sh"] if is_wrapped else [python, "agent.py"])
    payload, notes = last_payload(project, CRASH_AFTER)
    assert payload == {"order": "again"}
    assert "Every worker loads vendor itself" in notes
    assert "reads ORDER" in notes


def test_a_library_that_imports_the_users_code_is_named(project):
    python = make_environment(project.root / "venv", vendor="import settings")
    project.file("settings.py", "import os\nPID = os.getpid()")
    project.write(
        "import vendor\npost({'order': vendor.settings.PID == os.getpid()}, 'k')", command=[python, "agent.py"]
    )
    payload, notes = last_payload(project, CRASH_AFTER)
    assert payload == {"order": True}
    assert "loads vendor itself, and what it imports later, because it imports your settings" in notes


@pytest.mark.parametrize(("ending", "is_warm"), [("", True), ("started.wait()", False)])
def test_a_thread_that_a_library_starts_on_import_runs_in_every_worker(project, ending, is_warm):
    library = "import os, queue, threading\nPID, jobs, started = os.getpid(), queue.Queue(), threading.Event()\n"
    library += f"threading.Thread(target=lambda: started.set() or jobs.get()(), daemon=True).start()\n{ending}"
    python = make_environment(project.root / "venv", vendor=library)
    source = """
        import threading, vendor
        ran = threading.Event()
        vendor.jobs.put(ran.set)
        assert ran.wait(5)
        post(key="k")
        post({"is_warm": is_warm(vendor)}, path="/seen")
    """
    project.write(source, command=[python, "agent.py"], prelude=WARM_PRELUDE)
    payload, notes = last_payload(project, CRASH_AFTER)
    assert (payload, "needs a thread" in notes) == ({"is_warm": is_warm}, not is_warm)


def test_a_python_that_a_wrapper_starts_is_forked_with_all_that_the_wrapper_gave_it(system):
    python = make_environment(system.root / "venv", vendor=READS_ORDER)
    system.file("inner/own/helper.py", "NAME = 'helper'")
    script = f"""
        cd inner; umask 027
        echo typed | ORDER=A-17 PYTHONPATH="own:$PYTHONPATH" {python} ../agent.py word >printed
        echo "{{\\"code\\": $?, \\"seen\\": $(cat printed)}}" | curl -s --max-time 5 -d @- "$SHOP_URL/seen"
    """
    system.file("run.sh", script)
    source = """
        import helper, vendor
        post(key="k")
        folder = os.path.basename(os.getcwd())
        print(json.dumps([is_warm(vendor), vendor.ORDER, helper.NAME, input(), sys.argv[1], folder, os.umask(0)]))
        sys.exit(7)
    """
    need("curl")
    system.write(source, command=["sh", "run.sh"], prelude=WARM_PRELUDE)
    payload, _ = last_payload(system, CRASH_AFTER)
    assert payload == {"code": 7, "seen": [True, "A-17", "helper", "typed", "word", "inner", 0o27]}


@pytest.mark.parametrize(("signal", "seen"), [("TERM", "handled 3"), ("KILL", "137")])
def test_a_wrappers_signal_reaches_the_fork(project, signal, seen):
    script = f"""
        mkfifo ready; python agent.py & read _ <ready; rm ready
        kill -{signal} $!; wait $!; code=$?
        python agent.py $(cat handled) $code
    """
    project.file("run.sh", script)
    source = """
        import fcntl, signal
        fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)  # free only once the first is dead
        if sys.argv[1:]:
            sys.exit(post({"order": " ".join(sys.argv[1:])}, "k") and 0)
        signal.signal(signal.SIGTERM, lambda *_: print("handled", file=open("handled", "w"), flush=True) or sys.exit(3))
        print(file=open("ready", "w"), flush=True)
        while True: select.select([], [], [])
    """
    project.write(source, command=["sh", "run.sh"], prelude=f"import select\n{PRELUDE}")
    assert last_payload(project)[0] == {"order": seen}


def test_the_agent_may_live_in_an_environment_without_indoubt(project):
    python = make_environment(project.root / "venv", only_here="ORDER = 'A-17'")
    source = """
        import importlib.util, only_here
        assert not any(importlib.util.find_spec(name) for name in ("indoubt", "msgspec", "h11"))
        post({"order": only_here.ORDER})
    """
    result = project.write(source).check(env={"PATH": python.removesuffix("/python") + ":/usr/bin:/bin"})
    assert (result.codes, result["workers"]) == ({"DUPLICATE_EFFECT"}, "forked")
    assert result["findings"][0]["site"] == "agent.py:7"


@pytest.mark.parametrize("wrapper", [[], ["env"]])
def test_the_users_own_installed_package_is_never_loaded_ahead(project, wrapper):
    source = PRELUDE + "import uuid\nKEY = uuid.uuid4().hex\nif __name__ == '__main__':\n"
    python = make_environment(
        project.root / "venv", their_agent=source + "    import their_agent as a; post(key=a.KEY)"
    )
    result = project.write(command=[*wrapper, python, "-m", "their_agent"]).run(CRASH_AFTER)
    assert (result.codes, result["workers"]) == ({"DUPLICATE_EFFECT"}, "forked")


@pytest.mark.parametrize(
    "ending",
    [
        "import atexit; atexit.register(post, key='k')",
        "import threading; threading.Timer(5, post, kwargs={'key': 'k'}).start()",
        "import multiprocessing as m\nif __name__ == '__main__':\n"
        "    p = m.get_context('spawn').Process(target=post, kwargs={'key': 'k'}); p.start(); p.join()\n"
        "    sys.exit(p.exitcode)",
    ],
)
def test_work_after_the_last_line_still_happens_in_a_fork(project, ending):
    result = project.write(ending).run(CRASH_AFTER)
    assert (result["verdict"], result["workers"]) == ("recovered", "forked")


def test_a_file_left_open_is_flushed_at_exit(project):
    project.write("""
        log = open("done", "a+")
        log.seek(0)
        if not log.read():
            post()
            log.write("yes")
    """)
    assert project.run({"event": "worker.exit", "ordinal": 1, "kind": "crash"})["verdict"] == "recovered"


@pytest.mark.parametrize(
    "command",
    [
        ["python", "-u", "-W", "ignore", "agent.py", "data.txt"],
        ["./agent.py", "data.txt"],
        ["sh", "-c", 'python "$0" "$1"', "agent.py", "data.txt"],
    ],
)
def test_ways_to_start_python(project, command):
    project.file("data.txt", "A-17")
    source = "post({'order': open(sys.argv[1]).read()}, key='k')"
    project.write(source, command=command, prelude="#!/usr/bin/env python\n" + PRELUDE)
    (project.folder / "agent.py").chmod(0o755)
    result = project.check()
    assert result["verdict"] == "recovered"
    assert result.events("http.request")[0]["identity"] == {"order": "A-17"}


def test_each_run_has_the_projects_files_an_empty_home_and_few_variables(project):
    project.file("prompts/system.txt", "be kind")
    source = """
        assert "AWS_SECRET" not in os.environ and os.environ["MODE"] == "test"
        assert os.listdir(os.environ["HOME"]) == [] and os.getcwd() == os.environ["PWD"]
        assert open("prompts/system.txt").read() == "be kind"
        post(key="k")
    """
    project.write(source, agent='env = { MODE = "test" }')
    assert project.check(env={"AWS_SECRET": "x"})["verdict"] == "recovered"


@pytest.mark.slow
def test_going_on_from_a_savepoint_gives_the_verdicts_of_running_from_the_start(tmp_path):
    source = """
        tries = int(open("tries").read()) if os.path.exists("tries") else 0
        open("tries", "w").write(str(tries + 1))
        post(key=f"k{tries // 2}")
    """
    project, kinds = Project(tmp_path).write(source), ("--faults", "reset,timeout,error,late_commit")
    resumed = project.check(*kinds, "--prune", "none", depth=2)
    # A link is something that a savepoint cannot hold.
    project.write("        os.path.islink('link') or os.symlink('x', 'link')" + source, tables=REFUND)
    from_the_start = project.check(*kinds, "--out", "again", depth=2)
    assert resumed["verdicts"] == from_the_start["verdicts"]
    assert resumed["verdicts"]["unrecoverable"] > 0 < resumed["verdicts"]["recovered"]
