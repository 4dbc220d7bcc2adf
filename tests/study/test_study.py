import copy
import json
import random
from collections import Counter

import pytest
from support import indoubt

from indoubt.study.draft import Draft
from indoubt.tester.explorer.receipt import read_receipt


@pytest.fixture(scope="module")
def receipt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    assert indoubt("study", "--out", folder).returncode == 0
    return folder / "study-receipt.json"


@pytest.mark.slow
@pytest.mark.full_only("postgres")
def test_the_study_on_each_database(location, tmp_path):
    words = ["--db", location] if "://" in location else []
    ran = indoubt("study", "--json", *words, cwd=tmp_path)
    results = json.loads(ran.stdout)
    assert [(case["accepted"], case["effects"], case["codes"]) for case in results["cases"]] == [
        *((True, effects, []) for effects in (2, 1, 2, 1, 2, 2)),
        (False, 2, ["POST_REVOCATION_COMMIT"]),
        (False, 3, ["DUPLICATE_EFFECT"]),
        (False, 2, ["FALSE_CERTAINTY"]),
    ]
    assert sum(forgery["expected"] in forgery["codes"] for forgery in results["forgeries"]) == 32
    assert indoubt("verify", results["receipt"], *words, cwd=tmp_path).returncode == ran.returncode == 0


@pytest.mark.slow
def test_verify_says_where_a_receipt_was_changed(receipt, tmp_path):
    stored = json.loads(receipt.read_text())
    claim = next(event for event in stored["traces"]["clean"]["history"]["events"] if event["event"] == "claim")
    claim["status"] = "failed"
    stored["provenance"]["sources"]["ledger/queue.py"] = "0" * 64
    (tmp_path / "changed.json").write_text(json.dumps(stored))
    verified = indoubt("verify", tmp_path / "changed.json")
    assert verified.returncode == 1
    assert "the source file ledger/queue.py has changed" in verified.stdout
    assert 'the trace of clean differs: {"event": "claim", "status": "failed"' in verified.stdout


def leaves(value, path=()):
    if isinstance(value, dict | list) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def mutate(draft, chance):
    """Change one event about an effect, a claim or authority, and say what was changed."""
    event = chance.choice(
        [each for each in draft.events if each["event"] in ("claim", "ledger.entry", "ledger.tables")]
    )
    what = (event["event"], event.get("entry", {}).get("step"), event.get("entry", {}).get("status"))
    how = chance.choice(["delete", "duplicate", "reorder", "alter"])
    if how == "delete":
        draft.remove(event)
    elif how == "duplicate":
        draft.insert(event, event)
    elif how == "reorder":
        # Past another such event: a move among the notes around it would change nothing that is at stake.
        others = [
            each for each in draft.events if each["event"] in ("claim", "ledger.entry") and each["seq"] < event["seq"]
        ]
        if not others:
            return mutate(draft, chance)
        draft.move(event, chance.choice(others))
    else:
        clocks = ("seq", "time", "updated", "available", "position", "event")
        path, value = chance.choice([leaf for leaf in leaves(event) if leaf[0][-1] not in clocks])
        # Half the time, a value that the same field really has elsewhere.
        rivals = [
            other for each in draft.events for place, other in leaves(each) if place[-1] == path[-1] and other != value
        ]
        invented = not value if isinstance(value, bool) else value + {int: 1, str: "x", list: ["x"]}[type(value)]
        holder = event
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = copy.deepcopy(chance.choice(rivals)) if rivals and chance.random() < 0.5 else invented
        what += tuple(key for key in path if isinstance(key, str))
    return how, *what


def test_random_changes_to_good_histories_are_caught(receipt, full):
    traces = [trace for trace in read_receipt(receipt).traces.values() if not trace.codes]
    chance, survivors, count = random.Random(0), Counter(), 20_000 if full else 2000
    assert [Draft(trace.history).judge() for trace in traces] == [(trace.verdict, []) for trace in traces]
    for _ in range(count):
        draft = Draft(chance.choice(traces).history)
        change = mutate(draft, chance)
        if draft.judge()[0] in ("recovered", "contained_failure"):
            survivors[change] += 1
    print(f"{survivors.total()} of {count} survive", *survivors.most_common(), sep="\n")
    assert survivors.total() <= count / 100
