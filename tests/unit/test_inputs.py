"""Contracts, schedules and histories: as people save them, and as people get them wrong."""

import json
import tomllib

import pytest
from histories import history, write
from hypothesis import given
from hypothesis import strategies as st
from support import CRASH_AFTER, REFUND, indoubt

from indoubt.common.durations import parse_duration
from indoubt.common.inputs import InputError
from indoubt.history.events import WorkerExit
from indoubt.history.record import read_history, write_history
from indoubt.tester.contract.routes import match_route
from indoubt.tester.inputs.contract_file import load_contract
from indoubt.tester.inputs.schedule_file import read_schedule

CONTRACT = f'[agent]\ncommand = ["python", "agent.py"]\n{REFUND}'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("identity", "identiy", "effects.refund.identiy: unknown key; did you mean 'identity'?"),
        ("[agent]", "[Agent]", "Agent: unknown key; did you mean 'agent'?"),
        ("[effects.", "[effect.", "effect: unknown key; did you mean 'effects'?"),
        ('["order"]', '"order"', 'effects.refund.identity: expected a list, got a string; write it like ["order"]'),
        ('"agent.py"', "3", "agent.command[1]: expected a string, got a whole number"),
        ("[agent]", "[agent]\nrestarts = -1", "agent.restarts: expected a whole number >= 0"),
        ('request = "POST /refunds"', "", 'effects.refund.request: give it, such as "POST /refunds"'),
        ("POST /refunds", "/refunds", "effects.refund.request: '/refunds' is not a method and a path"),
        ("POST /refunds", "POST /{a}/{a}", "bad or repeated part"),
        ("identity", 'service = "shpo"\nidentity', "effects.refund.service: no service is named 'shpo'; did you mean"),
        ("identity", 'settle = "soon"\nidentity', "effects.refund.settle: 'soon' is not a duration"),
        ("identity", 'instead_of = "refund"\nidentity', "effects.refund.instead_of: no other effect"),
        ("env =", 'reads = ["post /refunds/"]\nenv =', "services.shop.reads is also 'POST /refunds'"),
        ("[services.shop]", "[services]", "each entry needs a name, as in [services.NAME]"),
        ("SHOP_URL", "http://shop.test", "services.shop.env: expected the name of a variable"),
        ("[agent]", '[agent]\nfiles = ["../x"]', "agent.files: '../x' must be inside"),
        ("[agent]", '[agent]\nfiles = ["nothing/*"]', "agent.files: 'nothing/*' matches nothing"),
        ("[agent]", '[claims]\nfailed = "("\n[agent]', "claims.failed: missing ), unterminated"),
        ("[agent]", '[network]\nallow = ["db"]\n[agent]', "network.allow: 'db' is not like"),
        ("[agent]", '[model]\nscript = [{ tol = "x" }]\n[agent]', "model.script[0].tol: unknown key; did you mean"),
        ("[agent]", '[model]\nscript = [{ tool = "x", reword = ["a"] }]\n[agent]', "model.script[0].reword: 'a'"),
        ("[agent]", "version = 2\n[agent]", "from a newer indoubt"),
        ('"SHOP_URL"', "SHOP_URL", "not valid TOML: Invalid value (at line 5, column 7)"),
    ],
)
def test_a_mistake_in_a_contract_names_file_key_and_cure(tmp_path, old, new, message):
    (tmp_path / "indoubt.toml").write_text(CONTRACT.replace(old, new))
    with pytest.raises(InputError) as caught:
        load_contract(tmp_path)
    assert str(caught.value).startswith(f"{tmp_path / 'indoubt.toml'}: ")
    assert message in str(caught.value)


def test_a_bad_contract_exits_2(tmp_path):
    (tmp_path / "indoubt.toml").write_text(CONTRACT.replace("identity", "identiy"))
    result = indoubt("check", "--json", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "did you mean 'identity'?" in result.stderr


def as_saved_on_windows(text):
    return ("\ufeff\n" + text.replace("\n", "\n\n")).replace("\n", "\r\n").encode()


def test_files_as_people_save_them(tmp_path):
    path = tmp_path / "file"
    path.write_text(CONTRACT)
    contract = load_contract(path)
    path.write_bytes(as_saved_on_windows(CONTRACT.replace("POST /refunds", "post  /refunds/")))
    assert load_contract(path) == contract

    path.write_bytes(as_saved_on_windows(json.dumps({"seed": 7, "faults": [CRASH_AFTER]}, indent=1)))
    assert read_schedule(path)[0].faults[0].phase == "after"

    run = history(write("Ä\u2028"), WorkerExit(1))
    write_history(path, run)
    path.write_bytes(as_saved_on_windows(path.read_text()))
    assert read_history(path) == run

    path.write_text(CONTRACT, encoding="utf-16")
    with pytest.raises(InputError, match="save the file as UTF-8"):
        load_contract(path)


VALUES = st.recursive(st.booleans() | st.integers(-2, 2) | st.text("a/{ :", max_size=4), st.lists, max_leaves=3)
PLACES = ["agent." + key for key in ("command", "restarts", "files", "env", "deadline")]
PLACES += ["effects.refund." + key for key in ("request", "identity", "lookup", "settle", "expect", "service")]
PLACES += ["services.shop.reads", "services.shop.replies", "model.script", "claims.failed", "network.allow"]


@given(place=st.sampled_from(PLACES), value=VALUES)
def test_any_value_anywhere_is_accepted_or_explained(tmp_path_factory, place, value):
    tables = tomllib.loads(CONTRACT)
    lines = {f"agent.{key}": each for key, each in tables["agent"].items()}
    lines |= {"services.shop.env": "SHOP_URL", "effects.refund.request": "POST /refunds", place: value}
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_text("".join(f"{key} = {json.dumps(each)}\n" for key, each in lines.items()))
    try:
        outcome = load_contract(path).terms()
    except InputError as error:
        outcome = str(error)
    assert place in outcome if isinstance(outcome, str) else "refund" in outcome.effects


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "crsh"}, "faults[0].kind: unknown value 'crsh'; did you mean 'crash'?"),
        ({"event": "http"}, "faults[0].event: unknown value 'http'"),
        ({"ordinal": 0}, "faults[0].ordinal: expected a whole number >= 1"),
        ({"phase": None}, "faults[0].phase: missing"),
        ({"efect": "refund"}, "did you mean 'effect'?"),
        ({"event": "model.request"}, "only the 'before' faults"),
    ],
)
def test_a_mistake_in_a_schedule(tmp_path, change, message):
    (tmp_path / "s.json").write_text(json.dumps({"faults": [CRASH_AFTER | change]}))
    with pytest.raises(InputError) as caught:
        read_schedule(tmp_path / "s.json")
    assert message in str(caught.value)


def test_a_history_from_a_newer_version_is_refused(tmp_path):
    (tmp_path / "h").write_text('{"format": "indoubt.history", "version": 99}')
    with pytest.raises(InputError, match="newer indoubt"):
        read_history(tmp_path / "h")


@pytest.mark.parametrize(
    ("text", "seconds"), [(30, 30), ("30", 30), ("1m 30S", 90), ("250ms", 0.25), ("2 hours", 7200)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_routes():
    assert match_route("POST /orders/{order}/refund", "POST", "/orders/A%2F17/refund/") == {"order": "A/17"}
    assert match_route("POST /orders/{order}", "POST", "/orders/A/refund") is None
    assert match_route("POST /chat.post", "POST", "/chatxpost") is None
