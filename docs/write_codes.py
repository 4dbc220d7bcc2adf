"""Writes the page of finding codes from the words that `indoubt explain` prints: python docs/write_codes.py"""

from pathlib import Path

from indoubt.reports.advice import usual_fix
from indoubt.reports.meanings import MEANINGS

PAGE = Path(__file__).with_name("codes.md")
HEAD = """\
# Finding codes

This page lists every code that a check or an audit of a ledger can report. `indoubt explain CODE` prints the same
words, and `docs/write_codes.py` writes the page from them. A finding itself gives a fix that fits your agent.

| Code | What happened | The usual fix |
|---|---|---|
"""


def render() -> str:
    return HEAD + "".join(f"| `{code}` | {meaning} | {usual_fix(code)} |\n" for code, meaning in MEANINGS.items())


if __name__ == "__main__":
    PAGE.write_text(render())
