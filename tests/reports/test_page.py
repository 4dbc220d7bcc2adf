"""The HTML report in a real browser, and hostile text and secrets in every format."""

import base64
import gzip
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect
from support import REFUND, indoubt

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&```\x1b[2J\x00"


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    yield page
    assert problems == []


def open_report(page, result):
    page.goto((result.cwd / result["html_file"]).as_uri())


@pytest.mark.slow
def test_from_the_matrix_to_the_run_to_the_broken_rule(project, page):
    open_report(page, project.write("post()").check(depth=2))
    expect(page.locator("h1")).to_contain_text("refund(order=A-17) was committed twice")
    page.get_by_label("crash after at refund #1: unrecoverable").click()
    expect(page.locator(".lanes span")).to_have_text(["worker-1", "worker-2", "shop"])
    expect(page.locator("details.fault.doubt")).to_contain_text("the worker is killed")
    expect(page.locator("details").last).not_to_have_class(re.compile("doubt"))
    page.locator("a.violation").first.click()
    expect(page.locator("details.broken pre")).to_be_in_viewport()
    expect(page.locator("details.broken pre")).to_contain_text('"event": "effect.commit"')
    page.locator("#run .cell").first.click()
    expect(page.locator("#run h2")).to_contain_text(", then ")
    expect(page.locator("article")).to_contain_text("agent.py:7")


def test_a_race_shows_two_workers_side_by_side_and_their_files(project, page):
    result = project.write("if not os.path.exists('sent'): open('sent', 'w'); post()").check("--faults", "overlap")
    open_report(page, result)
    expect(page.locator(".story")).to_contain_text("creates sent")
    page.get_by_label("overlap at file write sent #1: unrecoverable").click()
    expect(page.locator(".lanes span")).to_have_text(["worker-1", "worker-2", "files", "shop"])
    held, going = (
        page.locator("#run .words", has_text=words).bounding_box() for words in ("is held where", "starts the same job")
    )
    assert held["x"] < going["x"]


def test_by_keyboard_on_a_narrow_dark_screen(project, page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    open_report(page, project.write("post()").check())
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#run")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 21, 26)"


@pytest.mark.slow
def test_2000_runs_fit_in_5_mb_and_the_last_one_opens(project, page, full):
    runs = 2000 if full else 200
    result = project.write("for n in range(6): post({'order': n}, key=str(n))").check("--max-runs", runs, depth=2)
    assert result["runs"] == runs
    size = (result.cwd / result["html_file"]).stat().st_size
    assert size * 2000 / runs < 5_000_000
    page.goto((result.cwd / result["html_file"]).as_uri() + f"#run-{runs - 1}")
    expect(page.locator("#run h2")).to_contain_text(", then ")
    print(size, "bytes; shown after", page.evaluate("Math.round(performance.now())"), "ms")


@pytest.mark.slow
def test_the_studys_report(tmp_path, page):
    indoubt("study", "--out", tmp_path)
    page.goto((tmp_path / "study-report.html").as_uri())
    page.get_by_role("link", name="allow_revoked").click()
    expect(page.locator("details.broken")).to_contain_text("POST_REVOCATION_COMMIT")


def test_hostile_text_stays_text_and_secrets_stay_out(project, page):
    source = f"""
from langchain_core.tools import StructuredTool
def refund(card: str):
    url = os.environ["SHOP_URL"] + "/refunds?token=SECRET-query"
    body = json.dumps({{"order": {HOSTILE!r}, "card": card}}).encode()
    print({HOSTILE!r}, os.environ["TOKEN"])
    urlopen(Request(url, body, {{"Authorization": "SECRET-header"}}), timeout=5)
name = {HOSTILE!r}[:-1]  # LangChain refuses a NUL in a name
StructuredTool.from_function(refund, name=name, description="x").invoke({{"card": "SECRET-payload"}})
"""
    project.write(source, agent='env = { TOKEN = "SECRET-variable" }', tables=REFUND + "[workflow]\ntools = true")
    shown = indoubt("check", project.folder, "--depth", 1, cwd=project.root)
    assert (shown.returncode, "\x1b" in shown.stdout, "\\x1b[2J" in shown.stdout) == (1, False, True)
    files = {path.name: path.read_text() for path in (project.root / ".indoubt").iterdir()}
    packs = [
        gzip.decompress(base64.b64decode(pack)).decode() for pack in re.findall(r'"(H4sI[^"]+)"', files["report.html"])
    ]
    assert packs
    assert "SECRET" not in "".join([shown.stdout, *files.values(), *packs])

    failure = ElementTree.fromstring(files["junit.xml"]).find(".//failure")
    assert "<img src=x" in failure.get("message")
    assert "<img" not in MarkdownIt().render(files["summary.md"])
    page.goto(Path(project.root / ".indoubt" / "report.html").as_uri())
    page.get_by_role("link", name="Open the smallest").first.click()
    expect(page.locator("#run")).to_contain_text("calls </script><img src=x")
    assert page.locator("img").count() == 0
