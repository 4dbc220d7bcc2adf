"""The HTML report in a real browser, and hostile text and secrets in every format."""

import base64
import gzip
import re
import shlex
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


def test_a_partial_check_its_remarks_and_their_runs_on_a_phone_and_after_a_replay(project, page):
    source = """
        if os.path.exists("tried"):
            sys.exit(say("unknown"))
        open("tried", "w").close()
        for _ in range(2):
            try: sys.exit(post(key="k") and 0)
            except OSError: pass
        say("unknown")
    """
    result = project.write(source).check("--faults", "reset,error", "--max-runs", 30, depth=2)
    report = (result.cwd / result["html_file"]).read_bytes()
    page.set_viewport_size({"width": 390, "height": 800})
    open_report(page, result)
    expect(page.locator("h1")).to_contain_text(
        f"A partial check: no rule was broken in 30 runs, with {result['left_out']}"
    )
    expect(page.locator("#matrix h2")).to_have_text("The faults that were tried")
    cells = page.locator("#matrix .cell")
    assert all(cell.bounding_box()["x"] + cell.bounding_box()["width"] <= 390 for cell in cells.all())
    expect(cells.first.locator(".strike")).to_be_visible()
    expect(cells.first).to_have_attribute("title", re.compile(r"recovered; deeper, \d+ contained failure"))
    page.get_by_label("Verdict", exact=True).select_option("contained_failure")
    page.get_by_label("Depth").select_option("2")
    expect(page.locator("#list li")).to_have_count(result["verdicts"]["contained_failure"])
    assert "stopped safely" not in page.locator("main").inner_text().lower()
    remark = page.locator("#remarks article").first
    expect(remark.locator("h3")).to_contain_text("Contained failure")
    remark.get_by_role("link", name="Open the first").click()
    expect(page.locator("#run h2")).to_contain_text("contained failure")
    replayed = indoubt(*shlex.split(remark.locator(".replay").inner_text())[1:], cwd=project.root)
    assert (replayed.returncode, ".indoubt/replay/report.html" in replayed.stdout) == (0, True)
    assert (result.cwd / result["html_file"]).read_bytes() == report


@pytest.mark.parametrize(("status", "is_lifted"), [(500, False), (429, True)])
def test_the_shading_ends_where_the_checker_says_that_doubt_does(project, page, status, is_lifted):
    project.write("try: post()\nexcept OSError: say('failed')")
    result = project.run({"event": "http.request", "ordinal": 1, "kind": "error", "phase": "before", "status": status})
    assert result.codes == (set() if is_lifted else {"FALSE_CERTAINTY"})
    page.goto((result.cwd / result["html_file"]).as_uri() + "#run-0")
    claim = page.locator("details", has_text='"event": "claim"')
    expect(claim).to_have_count(1)
    assert ("doubt" in claim.get_attribute("class")) != is_lifted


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
    cases, controls, forgeries = (page.locator("table.expectations").nth(at).locator("tbody tr") for at in range(3))
    assert [rows.count() for rows in (cases, controls, forgeries)] == [6, 3, 32]
    expect(controls.first).to_contain_text("rejected with POST_REVOCATION_COMMIT; 2 effects")
    assert (page.locator("#matrix .badge.recovered").count(), page.locator(".badge.unrecoverable").count()) == (41, 0)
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
