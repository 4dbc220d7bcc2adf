"""Puts a finding in the user's own code: its line, and a patch that makes the function an effect of a ledger."""

import ast
import difflib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from indoubt.common.sdk_retries import RETRYING_SDKS
from indoubt.history.events import HttpRequest
from indoubt.history.report import LEDGER_MENDS, Finding
from indoubt.tester.boundaries.model.table import Model
from indoubt.tester.contract.model import Contract

MAX_SOURCE_BYTES = 2**20

Function = ast.FunctionDef | ast.AsyncFunctionDef
Insertion = tuple[int, int, str]  # a line's index, a column in bytes, and what goes there

# Reports are shared, so a line that may hold a credential is left out.
_SECRET = re.compile(
    r"""(?i)\b(sk|rk|xox.|xapp|gh[pousr]|whsec)[-_]\w|AKIA|Bearer \w|://\S+:\S+@|["'/](?=\w*\d)\w{24,}"""
    r"""|(secret|password|token|key)["']?\s*[=:]\s*["']\w|["'][^"']*secret"""
)
_NOT_DATA = re.compile(r"(?i)ctx|context|runtime|config|client|session|conn|^db$|cursor|state$|tool_?call_?id")
_OF_A_GENERAL_HELPER = {"method", "path", "url", "endpoint", "route", "query"}
_FREE_TEXT = re.compile(r"(?i)(reason|message|note|text|body|comment|summary|description|subject|content|title)$")
_ID = re.compile(r"(?i)(^|_)(id|number|order|ticket|invoice|charge|intent|customer|email|to|channel|repo)$")
_SCALARS = ("str", "int", "float", "Decimal", "UUID")


def locate_in_code(finding: Finding, contract: Contract) -> None:
    name, _, number = (finding.site or "").rpartition(":")
    path = contract.folder / name
    if not number.isdecimal() or not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
        return
    try:
        tree, lines = ast.parse(data := path.read_bytes()), data.decode().splitlines(keepends=True)
        line = lines[int(number) - 1].strip()
    except SyntaxError, ValueError, IndexError:  # a newer Python's, or edited since
        return
    finding.line = None if _SECRET.search(line) else line
    around = [node for node in ast.walk(tree) if _spans(node, int(number))]
    if finding.code not in LEDGER_MENDS or finding.effect is None or (function := _effect_function(around)) is None:
        return
    changes = [*_sdk_switches(tree, finding), *_decoration(tree, around[0], function, finding, contract)]
    patch = _as_patch(Path(name), lines, changes)
    finding.patch = None if _SECRET.search(re.sub(r"(?m)^\+.*@ledger.*", "", patch)) else patch or None


def _spans(node: ast.AST, number: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= number <= (node.end_lineno or 0)


def _effect_function(around: list[ast.AST]) -> Function | None:
    """None where one call of it is not one effect: it loops, or sends whatever it is given."""
    function = next((node for node in reversed(around) if isinstance(node, Function)), None)
    if function is None or any(
        isinstance(node, ast.For | ast.AsyncFor | ast.While) for node in around[around.index(function) :]
    ):
        return None
    is_general = not _OF_A_GENERAL_HELPER.isdisjoint(argument.arg for argument in _arguments(function))
    return None if is_general or any(isinstance(node, ast.Yield) for node in ast.walk(function)) else function


def _arguments(function: Function) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def _decoration(
    tree: ast.Module, outermost: ast.AST, function: Function, finding: Finding, contract: Contract
) -> Iterator[Insertion]:
    if any(".effect(" in ast.unparse(each) for each in function.decorator_list):
        return
    options = ", ".join(_options(tree, function, finding, contract))
    is_one_of_several = sum(each.effect == finding.effect for each in finding.history.contract.expected) > 1
    if is_one_of_several and not all(
        f"{{{name.rpartition('.')[2]}}}".lower() in options.lower() for name in finding.identity
    ):
        return  # the key would not tell the job's own effects apart, and all but the first would be skipped
    assert isinstance(outermost, ast.stmt)
    if not any(isinstance(node, ast.Name) and node.id == "ledger" for node in ast.walk(tree)):
        first_line = min(node.lineno for node in (outermost, *getattr(outermost, "decorator_list", ())))
        yield first_line - 1, 0, 'from indoubt import Ledger\n\nledger = Ledger("effects.db")\n\n\n'
    yield function.lineno - 1, 0, f"{' ' * function.col_offset}@ledger.effect({options})\n"


def _options(tree: ast.Module, function: Function, finding: Finding, contract: Contract) -> Iterator[str]:
    kinds = {each.arg: ast.unparse(each.annotation) if each.annotation else "" for each in _arguments(function)}
    names = [name for name in kinds if name not in ("self", "cls")]
    excluded = [
        name
        for name in names
        if kinds[name] not in _SCALARS and (_NOT_DATA.search(name) or _NOT_DATA.search(kinds[name]))
    ]
    reworded = _reworded(contract, function.name)
    ignored = [name for name in names if name in reworded or (_FREE_TEXT.search(name) and "model" in contract.tables)]
    data = [name for name in names if name not in (*excluded, *ignored) and kinds[name] in ("", *_SCALARS)]
    identity = {name.rpartition(".")[2].lower() for name in finding.identity}
    in_key = [name for name in data if name.lower() in identity or _ID.search(name)]
    in_key = in_key or [name for name in data if kinds[name] and not _FREE_TEXT.search(name)]
    label = re.sub(r"\W+", "_", finding.effect or "")
    if in_key:
        yield f'key="{":".join([label, *(f"{{{name}}}" for name in in_key)])}"'
    elif job_id := _job_id(tree, function):
        yield f'key=lambda: f"{label}:{{{job_id}}}"'
    else:
        yield f'key="{label}"'
    yield from (f"{option}={json.dumps(each)}" for option, each in (("ignore", ignored), ("exclude", excluded)) if each)


def _reworded(contract: Contract, tool: str) -> set[str]:
    model: Model | None = contract.tables.get("model")
    scripts = [model.script, *(each.script for each in model.conversations)] if model else []
    return {
        name
        for script in scripts
        for step in script
        for call in step.calls
        if call.tool == tool
        for name in call.reword
    }


def _job_id(tree: ast.Module, function: Function) -> str | None:
    """For a function that reads its job from the module, as in `TICKET["id"]`."""
    used, found = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}, []
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            keys = (
                [key.value for key in node.value.keys if isinstance(key, ast.Constant)]
                if isinstance(node.value, ast.Dict)
                else []
            )
            found += [
                (target.id, f"{target.id}[{key!r}]") for key in keys if str(key).isidentifier() and _ID.search(str(key))
            ]
            found += [(target.id, target.id)] if not keys and target.id in used and _ID.search(target.id) else []
    return min(found, key=lambda each: each[0] not in used)[1] if found else None


def _sdk_switches(tree: ast.Module, finding: Finding) -> Iterator[Insertion]:
    writes = (event for event in finding.history.events if isinstance(event, HttpRequest) and event.role == "write")
    for sdk in {RETRYING_SDKS[write.sdk] for write in writes if write.sdk in RETRYING_SDKS and write.key is None}:
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call) and sdk.argument):
            is_set = any(each.arg in (None, sdk.argument.partition("=")[0]) for each in call.keywords)
            if re.match(sdk.constructor, ast.unparse(call)) and not is_set:
                given: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
                last = max(given, key=lambda each: (each.lineno, each.col_offset), default=None)
                if last is None:
                    yield (call.end_lineno or 0) - 1, (call.end_col_offset or 0) - 1, sdk.argument
                else:
                    yield (last.end_lineno or 0) - 1, last.end_col_offset or 0, f", {sdk.argument}"


def _as_patch(name: Path, lines: list[str], changes: list[Insertion]) -> str:
    changed = list(lines)
    for _, (index, column, text) in sorted(enumerate(changes), key=lambda each: (*each[1][:2], each[0]), reverse=True):
        line = changed[index].encode()
        ending = "\r\n" if line.endswith(b"\r\n") else "\n"
        changed[index] = f"{line[:column].decode()}{ending.join(text.split(chr(10)))}{line[column:].decode()}"
    return "".join(difflib.unified_diff(lines, "".join(changed).splitlines(keepends=True), str(name), str(name), n=1))
