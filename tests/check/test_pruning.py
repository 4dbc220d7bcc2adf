import pytest
from support import SPECIMENS, indoubt, need_namespaces

QUICK = ["http-mark-before-send", "http-lookup-error-as-absent"]
READ = 'urlopen(os.environ["SHOP_URL"] + "/orders", timeout=30).close()\n'


def stories(result):
    return [(finding["code"], finding["effect"], finding["schedule"]) for finding in result["findings"]]


def check_each_way(project, *ways, kinds="reset,timeout,error,late_commit", **options):
    need_namespaces()
    words = ["--max-runs", 9000, *(["--faults", kinds] if kinds else [])]
    return [project.check("--prune", way, "--out", way, *words, depth=2, **options) for way in ways]


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        every = sorted(folder.name for folder in SPECIMENS.iterdir())
        metafunc.parametrize("name", every if metafunc.config.getoption("--full") else QUICK)


@pytest.mark.slow
def test_pruning_keeps_a_specimens_codes(project, name, full):
    kinds = None if full else "crash,error"
    whole, sound, likely = check_each_way(project, "none", "sound", "likely", kinds=kinds, path=SPECIMENS / name)
    print(name, whole["runs"], sound["runs"], likely["runs"])
    assert (whole.codes, whole["left_out"]) == (sound.codes, 0)
    assert whole.codes == likely.codes


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(
            "resumed = os.path.exists('mark')\n"
            f"try:\n    {READ}except OSError as error:\n"
            "    if getattr(error, 'code', 0) == 429: open('mark', 'w')\n    raise\n"
            "try:\n    post(key='k')\nexcept OSError:\n    post(key='other' if resumed else 'k')",
            id="a file",
        ),
        pytest.param(
            "if not os.path.exists('day'): open('day', 'w').write(str(int(time.time()) // 10**6))\n"
            "is_late = int(time.time()) // 10**6 > int(open('day').read())\n"
            f"{READ.replace('30', '2e6')}"
            "try:\n    post(key='k')\nexcept OSError:\n    post(key='other' if is_late else 'k')",
            id="the time",
        ),
    ],
)
@pytest.mark.slow
def test_states_that_differ_only_in_this_are_kept_apart(project, program):
    whole, pruned = check_each_way(project.write(program), "none", "sound")
    assert stories(pruned) == stories(whole)
    assert [(found, len(schedule["faults"])) for found, _, schedule in stories(pruned)] == [("DUPLICATE_EFFECT", 2)]
    assert 0 < pruned["skipped"]["same_state"] == whole["runs"] - pruned["runs"]


@pytest.mark.slow
def test_only_sound_pruning_finds_what_an_agent_remembers(project):
    project.write("""
        failures = 0
        for order in "AB":
            for attempt in range(3):
                try:
                    post({"order": order}, key=order + "x" * (failures > 1 and attempt == 1))
                    break
                except OSError:
                    failures += 1
    """)
    sound, likely = check_each_way(project, "sound", "likely")
    assert (sound.codes, likely.codes, likely["skipped"]["rejoined"] > 0) == ({"DUPLICATE_EFFECT"}, set(), True)
    assert "--prune sound" in likely["next_step"]


def test_a_small_budget_goes_to_the_writes_and_the_summary_says_what_was_skipped(project):
    need_namespaces()
    assert project.write(READ * 30 + "post()").check("--max-runs", 7).codes == {"DUPLICATE_EFFECT"}
    summary = indoubt(
        "check", project.write(READ + "post(key='k')").folder, "--faults", "crash,reset", cwd=project.root
    ).stdout
    assert "schedules: they go on from the same files and service state as others" in summary
