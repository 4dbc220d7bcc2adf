"""pytest, the Python API, regressions, the reference commands, and an installed copy."""

import shutil
import subprocess
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
from support import BIN, ENVIRONMENT, ROOT, SPECIMENS, indoubt

import indoubt as package


def run(*words, cwd):
    return subprocess.run(list(map(str, words)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_contracts_and_schedules_are_tests_under_xdist(project):
    (finding,) = project.write("post()").check()["findings"]
    shutil.copy(project.root / finding["schedule_file"], project.folder)
    words = [BIN / "pytest", "-n", 2, "--indoubt-depth", 1]
    before = run(*words, cwd=project.folder).stdout
    assert ("2 failed" in before, "DUPLICATE_EFFECT" in before) == (True, True)
    project.write("post(key='k')")
    assert "2 passed" in run(*words, cwd=project.folder).stdout


def test_the_plugin_loads_nothing_for_a_run_that_does_not_use_it(tmp_path):
    loaded = "sorted(name for name in sys.modules if name.startswith(('indoubt', 'msgspec', 'rich')))"
    (tmp_path / "test_x.py").write_text(
        f"import sys\ndef test(): assert {loaded} == ['indoubt', 'indoubt.pytest_plugin']"
    )
    assert run(BIN / "pytest", cwd=tmp_path).returncode == 0


def test_the_api_and_its_junit(project):
    report = package.check(
        project.write("post()", command=[sys.executable, "agent.py"]).folder, depth=1, out=project.root
    )
    assert (report.passed, [finding.code for finding in report.findings]) == (False, ["DUPLICATE_EFFECT"])
    suite = ElementTree.parse(project.root / "junit.xml").find("testsuite")
    assert (int(suite.get("tests")), int(suite.get("failures"))) == (report.runs, report.verdicts["unrecoverable"])
    with pytest.raises(package.InputError):
        package.check(project.root / "nowhere")


def test_a_saved_failure_runs_first_even_below_its_depth(project):
    check = partial(project.check, "--faults", "crash,error", path=SPECIMENS / "http-lookup-error-as-absent")
    assert check(depth=1).codes == set()
    assert check(depth=2).codes == {"DUPLICATE_EFFECT"}
    again = check(depth=1)
    assert (again.codes, again["notes"]) == ({"DUPLICATE_EFFECT"}, ["Saved failures ran first: 1 of 1 still fail."])


def test_explain_and_completion(tmp_path):
    assert "Silence is not an outcome" in indoubt("explain", "false-certainty").stdout
    assert "did you mean 'FALSE_SUCCESS'?" in indoubt("explain", "FALSE_SUCESS").stderr
    script = (
        indoubt("completion", "bash").stdout + "COMP_WORDS=(indoubt ch); COMP_CWORD=1; _shtab_indoubt; echo $COMPREPLY"
    )
    assert run("bash", "-c", script, cwd=tmp_path).stdout.strip() == "check"


@pytest.mark.parametrize(("variables", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color(variables, is_coloured):
    output = indoubt("explain", "x", env={"FORCE_COLOR": "1", "TERM": "xterm", **variables}).stderr
    assert ("31m" in output) == is_coloured


@pytest.mark.slow
def test_a_built_wheel_holds_all_that_the_demo_needs(tmp_path):
    pytest.importorskip("hatchling")
    assert run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    source = (
        "import indoubt.cli as cli, os, sys; assert cli.__file__.startswith(os.getcwd()); sys.exit(cli.main(['demo']))"
    )
    demo = run(sys.executable, "-c", source, cwd=tmp_path / "site")
    assert demo.returncode == 0, demo.stderr
