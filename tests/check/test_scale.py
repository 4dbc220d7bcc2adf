"""A check that is resumed, sharded or run on a cluster finds what one plain check does."""

import json
import re
import shlex
import signal
import subprocess
from contextlib import closing, contextmanager

import pytest
from clusters import DaskCluster
from support import BIN, ENVIRONMENT, Result, indoubt, wait_for

AGENT = """
    from lib.orders import ORDERS
    for order in ORDERS:
        try:
            post({"order": order}, key=order if order == "A" else None)
        except OSError:
            say("failed")
            sys.exit(1)
"""


@pytest.fixture
def agent(project):
    project.file("lib/orders.py", "import pathlib\nORDERS = pathlib.Path(__file__).with_name('orders.txt').read_text()")
    project.file("lib/orders.txt", "AB")
    return project.write(AGENT)


def gist(result):
    findings = [(each["code"], each["message"], each["schedule"], each["runs"]) for each in result["findings"]]
    return result.exit_code, result["verdicts"], result["fault_matrix"], findings


@contextmanager
def started(project, *words, runs):
    """A check that has finished this many runs."""
    command = [BIN / "indoubt", "check", project.folder, "--json", *words]
    with subprocess.Popen(command, cwd=project.root, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as check:
        files = lambda: (project.root / ".indoubt").glob("progress-*")  # noqa: E731
        wait_for(lambda: any(file.read_text().count("\n") > runs for file in files()), 180)
        yield check


@pytest.mark.slow
def test_an_interrupted_check_resumes(agent):
    whole = agent.check("--out", ".whole", depth=2)
    for number, runs in ((signal.SIGTERM, 20), (signal.SIGKILL, 40)):
        with started(agent, runs=runs) as check:
            check.send_signal(number)
    (progress,) = (agent.root / ".indoubt").glob("progress-*")
    progress.write_bytes(progress.read_bytes()[:-30])
    resumed = agent.check(depth=2)
    assert gist(resumed) == gist(whole)
    assert int(re.fullmatch(r"Resumed an interrupted check: (\d+) runs .*", resumed["notes"][-1])[1]) >= 39
    assert not progress.exists()


def test_a_check_starts_over_if_any_file_has_changed_or_it_is_told_to(agent):
    for change, words, notes in [
        ("lib/used_only_in_recovery.py", [], ["not resumed, because lib/used_only_in_recovery.py has changed"]),
        ("check.log", ["--fresh"], []),
    ]:
        with started(agent, runs=3) as check:
            check.kill()
        agent.file(change, "")
        result = agent.check("--max-runs", 9, *words, depth=2)
        assert [
            note.removeprefix("An interrupted check was ")[:-1] for note in result["notes"] if "resum" in note.lower()
        ] == notes


@pytest.mark.slow
def test_shards_merge_into_the_whole_check(agent):
    whole = agent.check("--prune", "none", depth=2)
    shards = [agent.check("--prune", "none", "--shard", f"{n}/3", "--out", f"parts/{n}", depth=2) for n in (1, 2, 3)]
    assert all(1 < shard["runs"] < whole["runs"] for shard in shards)
    merged = Result(indoubt("merge", "parts", "--json", "--out", "merged", cwd=agent.root), agent.root)
    assert (gist(merged)[:3], merged.codes) == (gist(whole)[:3], whole.codes)
    assert {each["code"]: each["runs"] for each in merged["findings"]} == {
        e["code"]: e["runs"] for e in whole["findings"]
    }
    assert (agent.root / "merged" / "junit.xml").read_text().count("<testcase") == whole["runs"]
    assert indoubt(*shlex.split(merged["findings"][0]["replay"])[1:], cwd=agent.root).returncode == 1


def test_a_merge_of_the_wrong_shards_is_refused(agent):
    def refusal(*places):
        ran = indoubt("merge", *places, cwd=agent.root)
        assert ran.returncode == 2
        return ran.stderr

    for out in ("one", "again"):
        agent.check("--shard", "1/2", "--out", out, depth=0)
    agent.write(AGENT + "\n    pass").check("--shard", "2/2", "--out", "edited", depth=0)
    assert "these are missing: 2" in refusal("one")
    assert "are both shard 1" in refusal("one", "again")
    assert "their source files differ" in refusal("one", "edited")
    assert "no shard-I-of-N.json" in refusal("agent")
    shard = agent.root / "one" / "shard-1-of-2.json"
    shard.write_text(json.dumps(json.loads(shard.read_text()) | {"version": 99}))
    assert "from a newer indoubt" in refusal("one")
    shard.write_text(shard.read_text()[:99])
    assert "not a whole shard" in refusal("one")
    assert "with I from 1 to N" in indoubt("check", agent.folder, "--shard", "0/2").stderr


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_finds_the_same(agent, tmp_path_factory):
    whole, folder = agent.check("--out", ".whole", depth=2), tmp_path_factory.mktemp("dask")
    agent.file(".env", "SECRET=real")
    with closing(DaskCluster(folder, workers=2)) as cluster:
        with started(agent, "--cluster", cluster.address, runs=whole["runs"] // 2) as check:
            wait_for(lambda: len(list(folder.glob("indoubt-*/**/orders.txt"))) == 2)
            cluster.workers[0].kill()
            assert (check.poll(), list(folder.glob("indoubt-*/**/.env"))) == (None, [])
            output = check.communicate()[0]
        assert gist(Result(subprocess.CompletedProcess([], check.returncode, output), agent.root)) == gist(whole)
        assert len(list(folder.glob("indoubt-*"))) == 1  # the one that was killed could not clean up

        agent.write("open(os.path.dirname(__file__) + '/.env')\npost()")
        lacking = agent.check("--cluster", cluster.address, "--out", ".lacking")
        assert (lacking.exit_code, "died of FileNotFoundError" in lacking.doubts) == (3, True)


def test_a_scheduler_that_is_not_there(agent):
    ran = indoubt("check", agent.folder, "--cluster", "pigeon://127.0.0.1", cwd=agent.root)
    assert (ran.returncode, "no Dask scheduler" in ran.stderr) == (2, True)
