"""The status page in a real browser."""

import re
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from ledgers import make_doubt, move_clock, run_sql
from playwright.sync_api import expect
from servers import ServerThread

from indoubt import InDoubt
from indoubt.watch.operations import Record
from indoubt.watch.receipts import Receipt

HOSTILE = "<img src=x onerror=alert(1)>\"'&\u202e"

pytestmark = pytest.mark.slow
on_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


@pytest.fixture
def sign_in(browser):
    problems = []

    def open_as(server, role, path="/"):
        page = browser.new_page(ignore_https_errors=True, viewport={"width": 390, "height": 800})
        page.on("console", lambda message: "status of 4" in message.text or problems.append(message.text))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.goto(server.url + path)
        page.get_by_label("Token").fill(server.token(role))
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("button", name="Sign out").wait_for()
        return page

    yield open_as
    assert problems == []


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= 390


def test_an_operator_acknowledges_a_miss_and_resolves_an_effect_over_tls(location, sign_in, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    with closing(ServerThread(location, certificate=tmp_path / "server.pem")) as server:
        admin = server.token("admin")
        server.ask(admin, "POST /v1/schedules", json={"jobs": {HOSTILE: {"every": "1h"}}})
        for seconds in (0, 3 * 3600):
            move_clock(server.service.ledger, seconds)
            server.ask(admin, "POST /v1/receipts", json={"job": HOSTILE, "verdict": "OK", "note": HOSTILE})
        make_doubt(server.service.ledger, HOSTILE, "default")
        page = sign_in(server, "admin")
        assert [(each["secure"], each["httpOnly"]) for each in page.context.cookies()] == [(True, True)]
        expect(page.locator("h1")).to_have_text("1 of 1 jobs need attention. Effects in doubt: 1.")
        expect(page.locator("#jobs .why")).to_be_in_viewport(ratio=1)
        assert fits_the_screen(page)
        page.locator("#doubts a").first.click()
        page.get_by_label("It happened").check()
        page.get_by_label("Result").fill('{"id": 5}')
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("status")).to_have_text(re.compile("Resolved by admin at .*: it happened"))
        assert server.service.ledger.find(HOSTILE).result == '{"id":5}'
        page.get_by_role("link", name="indoubt").click()
        page.locator("#jobs a").click()
        expect(page.locator("h1")).to_contain_text("onerror=alert(1)>\"'&\\u202e is DUE_UNOBSERVED_AFTER_GRACE")
        expect(page.locator("#receipts tr").last).to_contain_text("superseded by 2")
        assert fits_the_screen(page)
        page.get_by_label("Note").fill("host was down")
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.get_by_role("status")).to_contain_text("Acknowledged by admin")
        expect(page.locator("h1")).to_contain_text(" is OK")
        expect(page.locator("#plan")).to_contain_text("by admin: host was down")
        page.close()


@on_sqlite
def test_an_effects_page_says_what_is_known_and_no_more(server, sign_in):
    @server.service.ledger.effect(key="refund")
    def refund(note):
        raise TimeoutError

    with suppress(InDoubt):
        refund("x" * 5000 + "the end")
    page = sign_in(server, "reader", "/effect?job=default&key=refund")
    expect(page.locator("#cause")).to_contain_text("Attempt 1 raised TimeoutError")
    expect(page.locator("#key")).to_contain_text("does not know whether that was sent")
    expect(page.locator("#payload")).to_contain_text("x" * 5000 + "the end")
    expect(page.locator("#log tbody b")).to_contain_text(["STARTED", "IN_DOUBT"])
    assert (page.get_by_role("button", name="Resolve").count(), fits_the_screen(page)) == (0, True)


@on_sqlite
def test_a_page_left_open_cannot_follow_another_admin_or_a_later_attempt(server, sign_in):
    ledger = server.service.ledger
    for key, first, second in (("a", True, "It happened"), ("b", False, "It happened"), ("c", None, "It did not")):
        make_doubt(ledger, key, "default")
        page = sign_in(server, "admin", f"/effect?job=default&key={key}")
        ledger.resolve(key, committed=bool(first))
        if first is None:
            make_doubt(ledger, key, "default")
        before = ledger.find(key)
        page.get_by_label(second).check()
        page.get_by_role("button", name="Resolve").click()
        expect(page.get_by_role("alert")).to_contain_text(
            "attempted again" if first is None else "Yours was not stored"
        )
        assert ledger.find(key) == before


@on_sqlite
def test_an_acknowledgement_accepts_only_what_its_page_showed(server, sign_in):
    token = server.token("ping", "job")
    for _ in range(2):
        server.ask(None, f"POST /ping/{token}/fail", content="disk full")
    page, other = (sign_in(server, "admin", "/job?job=job") for _ in "12")
    run_sql(
        server.location, "UPDATE indoubt_documents SET body = replace(body, 'full', 'fine') WHERE space = 'receipt'"
    )
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.get_by_role("alert")).to_contain_text("has a broken seal")
    page.goto(f"{server.url}/job?job=job")
    expect(page.locator("h1")).to_contain_text("TAMPERED")
    page.get_by_label("I know why its seal is broken").check()
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator("h1")).to_contain_text("FAILED")
    other.get_by_role("button", name="Acknowledge").click()
    expect(other.get_by_role("alert")).to_contain_text("yours was not stored")


@on_sqlite
def test_effects_come_first_a_filter_says_what_it_hides_and_history_goes_on(server, sign_in):
    token = server.token("ping", "*")
    server.ask(None, f"GET /ping/{token}/other")
    server.service.backend.perform(Record([Receipt("billing", 0, "LOG")] * 250, server.service.receipt_store.sealer))
    for key in "abc":
        make_doubt(server.service.ledger, key, "billing")
    page = sign_in(server, "reader")
    expect(page.locator("h2")).to_have_text(["Effects in doubt", "Jobs"])
    page.get_by_label("Part of a job").fill("other")
    page.get_by_role("button", name="Filter").click()
    expect(page.get_by_role("status")).to_contain_text("leaves 0 of 3 effects in doubt, and 1 of 2 jobs")
    assert "None." not in page.locator("main").inner_text()
    page.goto(f"{server.url}/job?job=billing")
    expect(page.locator("#doubts tbody tr")).to_have_count(3)
    expect(page.locator("#more")).to_contain_text("receipts 51 to 250")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#receipts tbody tr")).to_have_count(50)


@on_sqlite
def test_signing_out_ends_the_session_and_so_does_its_time(server, sign_in):
    page, late = (sign_in(server, "admin") for _ in "12")
    (cookie,) = page.context.cookies()
    page.get_by_role("button", name="Sign out").click()
    expect(page.locator("h1")).to_have_text("Sign in")
    assert server.ask(None, "GET /", headers={"Cookie": f"{cookie['name']}={cookie['value']}"}).status_code == 401
    move_clock(server.service.ledger, 13 * 3600)
    late.reload()
    late.get_by_label("Token").fill("wrong")
    late.get_by_role("button", name="Sign in").click()
    expect(late.get_by_role("alert")).to_contain_text("unknown or revoked")


@on_sqlite
def test_a_form_on_another_site_changes_nothing(server, sign_in):
    make_doubt(server.service.ledger, "k", "default")
    page = sign_in(server, "admin")
    leaked = page.locator("[name=signature]").input_value()

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            fields = {"job": "default", "key": "k", "attempts": 1, "outcome": "not_applied", "signature": self.path[1:]}
            inputs = "".join(f'<input name="{name}" value="{value}">' for name, value in fields.items())
            self.send_response_only(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<form method=post action="{server.url}/resolve">{inputs}<button>Win</button>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        for signature in ("guess", leaked):
            page.goto(f"http://127.0.0.1:{site.server_port}/{signature}")
            page.get_by_role("button").click()
            expect(page.get_by_role("alert")).to_contain_text("did not come from the status page")
        page.close()
        site.shutdown()
    credentials, form = ("any", server.token("admin")), {"job": "default", "key": "k"}
    unsigned = server.ask(None, "POST /resolve", auth=credentials, data=form | {"attempts": 1, "outcome": "committed"})
    api = server.ask(None, "POST /v1/effects/resolve", auth=credentials, json=form | {"committed": True})
    assert (unsigned.status_code, api.status_code, server.service.ledger.find("k").state) == (403, 401, "in_doubt")
    assert "frame-ancestors 'none'" in server.ask(None, "GET /", auth=credentials).headers["Content-Security-Policy"]
