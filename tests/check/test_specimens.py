import json

import goldens
import pytest
from support import SPECIMENS, need, need_namespaces

ALL = sorted(folder.name for folder in SPECIMENS.iterdir())
COLD = ["http-check-then-retry", "http-fallback-to-voucher", "http-gather-drops-errors", "http-intent-then-lookup"]


def expected_of(name):
    return json.loads((SPECIMENS / name / "expected.json").read_text())


def marks_of(name):
    is_quick = name.startswith(("http", "node")) and expected_of(name)["depth"] == 1
    return () if is_quick else pytest.mark.slow


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in ALL])
@pytest.mark.full_only(
    "langchain-*", "langgraph-[eps]*", "*-ticket-key", "pydanticai-*", "http-budget-*", "shell-*-stable-key"
)
def test_specimen_gets_its_expected_codes_and_its_golden_histories(project, name):
    expected = expected_of(name)
    if name.startswith(("node", "shell")):
        need("node" if name.startswith("node") else "curl")
        need_namespaces()
    result = project.check("--shard", "1/1", path=SPECIMENS / name, depth=expected["depth"])
    assert result.codes >= set(expected["codes"])
    assert bool(result.codes) == bool(expected["codes"])
    assert result.exit_code == bool(expected["codes"])
    assert result["verdicts"]["inconclusive"] == 0
    assert result["runs"] == sum(result["verdicts"].values()) > 10
    assert result["workers"] == ("fresh" if name.startswith(("node", "shell")) else "forked")
    timelines = goldens.timelines(project.root / ".indoubt")
    for schedule, digest in goldens.read(name).items():
        assert goldens.digest(timelines[schedule]) == digest, (schedule, timelines[schedule])


@pytest.mark.parametrize("name", COLD)
@pytest.mark.slow
@pytest.mark.full_only("http-[cfg]*")
def test_cold_agrees_with_the_tuned_path(project, name):
    tuned, cold = (project.check(*words, path=SPECIMENS / name) for words in ([], ["--cold"]))
    assert (tuned["workers"], cold["workers"]) == ("forked", "fresh")
    assert cold["verdicts"] == tuned["verdicts"]
    assert cold.codes == tuned.codes


@pytest.mark.slow
def test_cold_cannot_prove_a_wait_endless_and_resets_it(project):
    timeout = {"event": "http.request", "ordinal": 1, "kind": "timeout", "phase": "before"}
    cold = project.run(timeout, words=["--cold"], path=SPECIMENS / "http-no-timeout")
    assert cold["verdict"] == "recovered"
    assert [event["by"] for event in cold.events("connection.end")] == ["time_limit"]
