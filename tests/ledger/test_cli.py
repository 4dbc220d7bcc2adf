import json
import re
from contextlib import suppress

import pytest
from ledgers import run_sql
from support import indoubt

from indoubt import Denied, InDoubt, Ledger


def test_an_operators_day(ledger, location):
    def run(*words, code=0):
        result = indoubt("ledger", *words, env={"INDOUBT_DB": location})
        assert result.returncode == code, result.stderr
        return result.stdout + result.stderr

    refund = ledger.effect(key="refund:{order}", job="ticket-1")(lambda order, note: 1 / (order == "B"))
    for order in "AB":
        with suppress(InDoubt):
            refund(order, "\x9b2J")
    assert re.findall(r"refund:\w", run("list", "--state", "in_doubt")) == ["refund:A"]
    assert [effect["state"] for effect in json.loads(run("list", "--json"))] == ["in_doubt", "committed"]
    shown = run("show", "refund:A")
    assert "note=ZeroDivisionError" in shown
    assert "\x9b" not in shown
    assert "1 effect in doubt" in run("audit")

    assert "own quotes" in run("resolve", "refund:A", "--committed", "--result", "re_1", code=2)
    run("resolve", "refund:A", "--committed", "--result", '"re_1"', "--note", "seen in the dashboard")
    assert refund("A", "\x9b2J") == "re_1"
    assert "cannot be resolved" in run("resolve", "refund:A", "--not-applied", code=2)

    assert "time zone" in run("grant", "agent", "--action", "*", "--expires", "2099-01-01", code=2)
    grant = run("grant", "agent", "--job", "ticket-1", "--action", "*", "--expires", "2099-01-01T00:00Z").strip()
    assert "2099-01-01" in run("list", "--grants")
    run("revoke", grant)
    with ledger.scope(subject="agent", grant=grant), pytest.raises(Denied, match="REVOKED"):
        refund("C", "")
    assert "Pruned 2 effects" in run("prune", "--older-than", "1ms")
    assert json.loads(run("audit", "--json")) == {"clean": True, "in_doubt": 0, "findings": []}


def test_audit_fails_on_tampering_and_a_mistyped_path_is_no_empty_ledger(tmp_path):
    with Ledger(tmp_path / "effects.db") as ledger:
        ledger.effect(key="k")(lambda: 1)()
    run_sql(str(tmp_path / "effects.db"), "DELETE FROM indoubt_documents")
    assert indoubt("ledger", "audit", cwd=tmp_path).returncode == 1
    assert indoubt("ledger", "audit", "--db", "efects.db", cwd=tmp_path).returncode == 2
    assert not (tmp_path / "efects.db").exists()


@pytest.mark.slow
def test_the_fix_that_a_finding_prints_makes_the_check_pass(project):
    (finding,) = project.write("post()").check()["findings"]
    decorator = re.search(r"@ledger.effect\(.*\)", finding["fix"])[0]
    project.write(f"""
        from indoubt import Ledger, current
        ledger = Ledger("effects.db")
        {decorator}
        def refund(order):
            return post({{"order": order}}, key=current().key)
        refund("A-17")
    """)
    assert project.check(depth=2)["verdict"] == "recovered"


@pytest.mark.slow
def test_a_check_names_the_sdks_own_retry_and_its_switch_ends_the_duplicate(project):
    source = """
        from slack_sdk import WebClient
        from indoubt import InDoubt, Ledger
        slack = WebClient("stand-in", base_url="https://slack.test/api/", SWITCH)
        try:
            Ledger("effects.db").effect(key="k")(lambda: slack.chat_postMessage(channel="C1", text="Hi")["ts"])()
        except InDoubt:
            say("unknown")
    """
    tables = '[services.slack]\nhost = "slack.test"\n[effects.message]\nrequest = "POST /api/chat.postMessage"\n'
    tables += 'reply = { ok = true, ts = "{id}" }'
    (finding,) = project.write(source.replace("SWITCH", ""), tables=tables).check()["findings"]
    switch = re.match(r"slack_sdk sends a write again by itself.*\n  WebClient\(\.\.\., (.*)\)", finding["fix"])[1]
    assert project.write(source.replace("SWITCH", switch), tables=tables).check()["findings"] == []
