"""A run in which recorded lives were played has the verdict, and the story, that real workers give it."""

import json
from collections import Counter

import pytest
from support import PRELUDE, REFUND, ROOT, graded_runs, indoubt, need, need_namespaces

from indoubt.history.timeline import by_strand, normalise

RETRY = """
def insist(*args, **options):
    for attempt in range(2):
        try: return post(*args, **options)
        except OSError: time.sleep(1)
    sys.exit(1)
"""
AGENTS = {
    "a random key": "insist(key=str(__import__('random').random()))",
    "a fresh id, kept in a file": """
        if not os.path.exists("key"):
            open("key", "w").write(__import__("uuid").uuid4().hex)
        insist(key=open("key").read())
    """,
    "the time in its body": "insist({'order': 'A-17', 'at': int(time.time())}, key='k')",
    "a lease in a file": """
        if os.path.exists("lease") and time.time() < float(open("lease").read() or 0):
            sys.exit(75)
        open("lease", "w").write(str(time.time() + 20))
        post()
    """,
    "the run's id as its key": "insist(key=os.environ['INDOUBT_RUN_ID'])",
}


def outcomes(project, *words, compares_stories=True, **options):
    """Of each schedule of a check, with the check's report."""
    result = project.check("--shard", "1/1", "--fresh", *words, **options)
    found = {}
    for run in graded_runs(project.root / ".indoubt"):
        story = normalise(by_strand(run["events"])) if compares_stories else None
        codes = sorted({violation["code"] for violation in run["violations"]})
        found[json.dumps(run["schedule"]["faults"])] = run["verdict"], codes, story
    return result, found


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.slow
def test_each_schedule_ends_as_it_does_with_real_workers(project, name):
    need_namespaces()
    project.write(AGENTS[name], prelude=PRELUDE + RETRY)
    words = ["--faults", "crash,timeout"]
    (tuned, derived), (plain, real) = (outcomes(project, *words, "--prune", way, depth=2) for way in ("sound", "none"))
    assert (tuned["derived_runs"] > len(derived) / 3, plain["derived_runs"]) == (True, 0), tuned["notes"]
    assert derived == {schedule: real[schedule] for schedule in derived}


@pytest.mark.parametrize("is_shell", [False, True])
def test_a_kill_at_any_write_is_cut_from_a_longer_life(project, is_shell):
    need_namespaces()
    if is_shell:
        need("curl")
        script = 'test -s done && exit\ncurl -sf --max-time 5 -d order=A-17 "$SHOP_URL/refunds" && echo yes >done'
        project.write(command=["sh", "run.sh"]).file("run.sh", script)
    else:
        project.write("""
            if not (os.path.exists("done") and open("done").read()):
                refund = post()
                with open("done", "w") as done:
                    done.write(refund["id"])
        """)
    words = ["--faults", "crash,reset", "--jobs", 1]
    (tuned, derived), (_, real) = (outcomes(project, *words, "--prune", way) for way in ("sound", "none"))
    assert derived == real
    assert tuned["derived_runs"] >= 4
    assert [(finding["code"], finding["flaky"]) for finding in tuned["findings"]] == [("DUPLICATE_EFFECT", False)]


def test_a_check_starts_again_with_real_workers_if_a_derived_run_misleads(project):
    """The agent keeps something of its job among an interpreter's own files, which a recording leaves out."""
    need_namespaces()
    project.write("""
        os.makedirs("__pycache__", exist_ok=True)
        if not os.path.exists("__pycache__/sent"):
            post()
            open("__pycache__/sent", "w").close()
    """)
    (tuned, derived), (_, real) = (
        outcomes(project, "--faults", "crash", "--jobs", 1, "--prune", way) for way in ("sound", "none")
    )
    assert derived == real
    assert (tuned.codes, tuned["derived_runs"]) == ({"DUPLICATE_EFFECT"}, 0)
    assert any(note.startswith("Every worker ran for real, because a derived run") for note in tuned["notes"])


def test_the_summary_says_how_many_runs_were_derived(project):
    summary = " ".join(
        indoubt(
            "check", project.write("post(key='k')", tables=REFUND).folder, "--depth", 1, cwd=project.root
        ).stdout.split()
    )
    derived = json.loads((project.root / ".indoubt" / "report.json").read_text())["derived_runs"]
    assert derived > 1
    assert f"Derived: in {derived} runs, a recording stood in" in summary


CASES = sorted(folder for kind in ("specimens", "blind-spots") for folder in (ROOT / "tests" / kind).iterdir())


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
@pytest.mark.full_only
def test_every_schedule_of_a_known_case_keeps_its_verdict(project, folder):
    options = {"path": folder, "depth": json.loads((folder / "expected.json").read_text())["depth"]}
    tuned, derived = outcomes(project, "--max-runs", 300, compares_stories=False, **options)
    _, real = outcomes(project, "--max-runs", 300, "--prune", "none", compares_stories=False, **options)
    shared = derived.keys() & real.keys()
    print(folder.name, len(shared), "schedules,", tuned["derived_runs"], "derived", tuned["notes"])
    if folder.name == "langgraph-parallel-branches":  # its branches race, so two real checks differ in some runs too
        assert {str(outcome) for outcome in derived.values()} == {str(outcome) for outcome in real.values()}
    else:
        assert Counter(derived[schedule] == real[schedule] for schedule in shared) == {True: len(shared)}
