"""Files that were stored in version 1 of their formats give the verdicts that they gave then."""

import pytest
from support import ROOT, indoubt

STORED = ROOT / "tests" / "version-1"


@pytest.mark.parametrize(
    "words",
    [
        ("grade", STORED / "pause.history.jsonl"),
        ("merge", STORED / "shard-1-of-1.json"),
        ("replay", STORED / "pause.schedule.json", "agent"),
    ],
    ids=lambda words: words[0],
)
def test_it_still_shows_its_duplicate(project, words):
    assert '"version":1' in words[1].read_text()
    project.write("if not os.path.exists('sent'): post(); open('sent', 'w')")
    shown = indoubt(*words, cwd=project.root)
    assert (shown.returncode, "DUPLICATE_EFFECT" in shown.stdout) == (1, True), shown.stderr
