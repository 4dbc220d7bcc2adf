"""The status page in a real browser."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from ledgers import make_doubt, move_clock
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror=alert(1)>\"'&\u202e"

pytestmark = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


@pytest.fixture
def context(server, browser):
    problems = []

    def open_as(role):
        page = browser.new_page(http_credentials={"username": "any", "password": server.token(role)})
        page.on("console", lambda message: "status of 4" in message.text or problems.append(message.text))
        page.on("dialog", lambda dialog: problems.append(dialog))
        page.goto(server.url)
        return page

    yield open_as
    assert problems == []


def test_an_operator_acknowledges_a_miss_and_resolves_an_effect(server, context):
    admin = server.token("admin")
    server.ask(admin, "POST /v1/schedules", json={"jobs": {HOSTILE: {"every": "1h"}}})
    for seconds in (0, 3 * 3600):
        move_clock(server.service.ledger, seconds)
        server.ask(admin, "POST /v1/receipts", json={"job": HOSTILE, "verdict": "OK", "note": HOSTILE})
    make_doubt(server.service.ledger, HOSTILE, "default")
    assert context("reader").locator("form[method=post]").count() == 0
    page = context("admin")
    page.set_viewport_size({"width": 360, "height": 640})
    expect(page.locator("h1")).to_have_text("1 of 1 jobs need attention. Effects in doubt: 1.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("It happened").check()
    page.get_by_label("Result").fill('{"id": 5}')
    page.get_by_role("button", name="Resolve").click()
    expect(page.locator("h1")).to_contain_text("Effects in doubt: 0")
    assert server.service.ledger.find(HOSTILE).result == '{"id":5}'
    assert list(server.service.ledger.log(HOSTILE))[-1].subject == "admin"
    page.locator("#jobs a").click()
    expect(page.locator("h1")).to_contain_text("<img src=x onerror=alert(1)>\"'&\\u202e is DUE_UNOBSERVED_AFTER_GRACE")
    expect(page.locator("#receipts tr").last).to_contain_text("superseded by 2")
    page.get_by_label("Note").fill("host was down")
    page.get_by_role("button", name="Acknowledge").click()
    expect(page.locator("h1")).to_contain_text(" is OK")
    expect(page.locator("#plan")).to_contain_text("by admin: host was down")


def test_a_page_left_open_cannot_resolve_a_later_attempt(server, context):
    make_doubt(server.service.ledger, "k", "default")
    page = context("admin")
    server.service.ledger.resolve("k", committed=False)
    make_doubt(server.service.ledger, "k", "default")
    page.get_by_label("It did not").check()
    page.get_by_role("button", name="Resolve").click()
    expect(page.get_by_role("alert")).to_contain_text("has been attempted again")
    assert server.service.ledger.find("k").state == "in_doubt"


def test_a_form_on_another_site_changes_nothing(server, context):
    make_doubt(server.service.ledger, "k", "default")
    page = context("admin")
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
