"""The manual's commands and code, taken from its pages."""

import re
import runpy
import shlex
import subprocess
import tomllib
from typing import get_args

import jsonschema
import pytest
from support import ENVIRONMENT, ROOT

from indoubt.cli.parser import build_parser
from indoubt.history.report import Code
from indoubt.reports.meanings import MEANINGS
from indoubt.tester.inputs.schema import contract_schema
from indoubt.watch.config import load_config
from indoubt.watch.rules import State

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, *languages):
    return [block for block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S) if block[0] in languages]


def run_commands(text, folder):
    printed = ""
    for line in text.splitlines():
        ran = subprocess.run(line, shell=True, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, check=False)
        assert ran.returncode == line.endswith("# exits 1"), line + ran.stdout + ran.stderr
        printed += ran.stdout
    return printed


def without_numbers(text):
    return re.sub(r"[0-9a-f]{10}|\d+", "N", text)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_the_tutorial_and_then_its_test(tmp_path):
    printed = ""
    for language, text in blocks(ROOT / "docs" / "tutorial.md", "python", "sh"):
        if language == "python":
            (tmp_path / "agent.py").write_text(text)
        else:
            printed += run_commands(text, tmp_path)
    for page in ("README.md", "docs/findings.md"):
        assert without_numbers(blocks(ROOT / page, "text")[0][1]) in without_numbers(printed)
    (tmp_path / "test_agent.py").write_text(blocks(ROOT / "docs" / "ci.md", "python")[0][1])
    run_commands("pytest test_agent.py", tmp_path)


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "frameworks").iterdir()), ids=lambda page: page.stem)
@pytest.mark.slow
@pytest.mark.full_only("langgraph", "openai-agents", "pydantic-ai")
def test_a_frameworks_commands(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run_commands(blocks(page, "sh")[0][1], tmp_path)


def test_the_first_steps_with_watch(tmp_path):
    run_commands(blocks(ROOT / "docs" / "watch.md", "sh")[0][1], tmp_path)
    table = re.findall(r"^\| `([A-Z_]+)` \|", (ROOT / "docs" / "watch.md").read_text(), re.M)
    assert tuple(table) == get_args(State)


def test_the_ledgers_code(tmp_path, monkeypatch, listener):
    import httpx

    import indoubt

    class Shop:
        def refund(self, *_, idempotency_key):
            return {"key": idempotency_key}

    monkeypatch.chdir(tmp_path)
    sent = []
    names = {"shop": Shop(), "url": listener.url, "httpx": httpx, "HttpWriter": indoubt.HttpWriter}
    names["send"] = lambda payload, idempotency_key: sent.append(payload)
    texts = [text for page in ("ledger.md", "grants.md") for _, text in blocks(ROOT / "docs" / page, "python")]
    for text in texts:
        exec(text, names)
    assert (sent, listener.visits) == ([{"template": "refunded"}], 1)
    assert [effect.state for effect in names["ledger"].effects()] == ["committed"] * 4


def test_the_transactions_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks(ROOT / "docs" / "transactions.md", "python")[0][1], names := {})
    assert names["db"].execute("SELECT * FROM credits").fetchall() == [("T-1", 1500)]
    assert [each.key for each in iter(names["ledger"].claim, None)] == ["mail:T-1"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_other_block_and_link_is_sound(page, tmp_path):
    for language, text in blocks(page, "toml", "python", "sh"):
        if language == "toml" and page.stem == "watch":
            (tmp_path / "watch.toml").write_text(text)
            assert load_config(tmp_path / "watch.toml").jobs
        elif language == "toml":
            jsonschema.validate({"agent": {"command": ["x"]}} | tomllib.loads(text), contract_schema())
        elif language == "python":
            compile(text, page.name, "exec")
        for words in (shlex.split(line, comments=True) for line in text.splitlines() if line.startswith("indoubt ")):
            assert build_parser().parse_args(words[1 : words.index("--") if "--" in words else None]).handler
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_each_remark_that_the_manual_quotes_is_one_that_a_check_makes():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs" / "inconclusive.md").read_text(), re.M)
    assert len(quoted) > 10
    assert [words for words in quoted if words not in source] == []


def test_the_schema_takes_every_contract_and_refuses_a_typo():
    for path in [*ROOT.glob("examples/**/*.toml"), *ROOT.glob("tests/specimens/*/*.toml")]:
        jsonschema.validate(tomllib.loads(path.read_text()), contract_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"agent": {"command": ["x"], "restart": 1}}, contract_schema())


def test_every_code_is_explained():
    assert set(MEANINGS) == set(get_args(Code))
    assert (ROOT / "docs" / "codes.md").read_text() == runpy.run_path(ROOT / "docs" / "write_codes.py")["render"]()
