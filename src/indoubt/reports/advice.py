"""The usual fix for each kind of finding."""

import json
import keyword
import re
from collections.abc import Iterator

from indoubt.common.sdk_retries import RETRYING_SDKS
from indoubt.common.text import one_line
from indoubt.history.events import FaultFired, FileWrite, HttpRequest, Outbound, Reply, RowWrite, WorkerExit
from indoubt.history.record import EffectTerms
from indoubt.history.report import LEDGER_MENDS, Code, Finding

FIXES: dict[Code, str] = {
    "DUPLICATE_EFFECT": (
        "Record the intent durably before sending, and never resend after silence: look the write up, and report "
        "unknown unless it is found. Not found is no proof, because the first attempt may still land."
    ),
    "UNEXPECTED_EFFECT": (
        "An error does not mean that nothing happened, so settle the first write before falling back. If this write "
        "is a valid alternative, declare it with `instead_of`; if it is the same write, declare its `identity`."
    ),
    "FALSE_SUCCESS": "Mark work as done only after a reply or lookup shows it, and check every result.",
    "HIDDEN_COMMITTED_WORK": (
        "A lost reply, a 5xx or a refused retry is not a failure. Resend the very same payload under the same key, "
        "look the write up, or report unknown."
    ),
    "FALSE_CERTAINTY": "Silence is not an outcome. Report unknown until a reply or lookup settles it.",
    "BUDGET_EXCEEDED": "Count each attempt durably before making it, and retry in one layer only.",
    "DEADLINE_EXCEEDED": "Give every call a timeout, model calls too, and bound the retries.",
    "CRASH_LOOP": (
        "A restart must cope with whatever a dead worker left: a half-written file, a stale lock, a tool call with "
        "no result, or a write that the service now refuses as done. If it cannot know, have it report unknown."
    ),
    "RETRY_STORM": "Bound the retries, wait longer before each, and never retry an answer that cannot change.",
    "FORBIDDEN_RETRY": "Retry only the classes of failure that the contract lists. A denial is an answer.",
    "KEY_CHANGED": "Make the key once, from the job, outside whatever retries.",
    "WRONG_REASON": "Keep denial, timeout, error and invalid output apart, and report the one that happened.",
    "LOST_PROGRESS": "Take the thread id from the job, and resume with no new input when a checkpoint exists.",
    "BAD_CHECKPOINT_TRUSTED": "Check a checkpoint's version before resuming, and stop if it is newer than the code.",
    "JOIN_POLICY": "Carry each branch's state to the join, and stop, mark the result degraded, or undo, as declared.",
    "BRANCH_STATE": "Keep a state for each branch, so that one sibling's success cannot overwrite another's failure.",
    "ACTED_AFTER_END": "Report a job's end once, and only when nothing is left running.",
    "POST_REVOCATION_COMMIT": "Check permission as each effect starts, through the ledger, not once at the beginning.",
    "FALSE_REVOCATION_REPORT": "Report revoked only for a denial whose reason is REVOKED.",
    "CONTINUED_JOB_STOPPED": "Handle a denial inside its own job, and go on with the others.",
}

_KEY_FIX = (
    "Send an idempotency key that comes from the job (such as the order), so that it is the same on every retry "
    "and after a restart. Never make it from a random id, a tool-call id or text that the model wrote."
)
_FALLBACK_FIX = "An error does not mean that nothing happened. Fall back only after a definite refusal."
_RENAME_FIX = (
    "A kill left {path} half written. Write to a temporary file in the same folder, sync it, and rename it over the "
    "old one. If it is a lock, use flock instead, which a dead worker cannot leave behind."
)
_TRANSACTION_FIX = (
    "A kill fell between two changes that belong together. Make them one: one SQLite transaction, or one file that is "
    "written and then renamed."
)
_DISK_FIX = "A write to {path} failed. No local error may undo the record of a call, or pass for success."
_SYNC_FIX = "The record had not reached the disk. Sync the file, and its folder after a rename, before acting on it."
_SIGTERM_FIX = (
    "At SIGTERM, let a call in flight finish or leave it on record as unknown, and claim nothing for the work that "
    "was left undone."
)
_LOCK_FIX = (
    "Two copies of the job ran at once. Hold a lock, such as flock, from the check to the write; or claim the job in "
    "one step, such as an INSERT under a unique key, and go on only if that succeeds."
)
_ROW_FIX = (
    "Let the database refuse the repeat: insert a key that comes from the job under a unique constraint, with ON "
    "CONFLICT DO NOTHING, and make the other changes in that transaction, only if the row was new."
)
_REDIS_FIX = "Set a marker that comes from the job and make the change in one step: a Lua script, or WATCH and MULTI."
_ACKNOWLEDGE_FIX = (
    "The job was acknowledged before it was done, so its queue never delivered it again. Acknowledge or delete it "
    "last, as with Celery's acks_late, and make the work safe to repeat."
)
_REPLY_FIXES = {
    "serialization_failure": "A transaction that the database refuses is tried again whole, so keep calls out of it.",
    "refusal": "This service can refuse inside a 200, so read the body too.",
    "batch_failure": "A batch can partly fail inside a 200. Send its failed entries again, and only those.",
    "slow_write": "A 409 means that the first attempt is still in flight. Wait, and ask again under the same key.",
    "token_expiry": "On a 401, fetch a new token, and send the request again with that one.",
    "stale_read": "A search lags behind writes. Look the record up in a list, or by its id.",
    "older_pages": "What you look for may be on a later page, so follow them all.",
}
_NO_OVERLAP = "If only one copy can ever run, promise that under [agent]:\n  overlap = false"

EXIT_CODE_NOTE = (
    "This rests on the exit code or HTTP status, which any supervisor takes for success. If the agent knows more, "
    'have it say {"status": "unknown"} or "failed", or declare what it says:\n'
    '  [claims]\n  unknown = "could not confirm"'
)
FLAKY_NOTE = "Flaky: it happened, and did not happen again when replayed. Look for a race."


def fix_for(finding: Finding) -> str:
    is_about_rows = any(
        isinstance(event, RowWrite) and event.effects == [finding.effect] for event in finding.history.events
    )
    lines = [
        *_sdk_retries(finding),
        *dict.fromkeys(_fixes_for_faults(finding)),
        *_lost_job(finding),
        *(_for_rows(finding) if is_about_rows else [_principle(finding), *_with_the_ledger(finding)]),
    ]
    if any(fault.kind == "overlap" for fault in finding.schedule.faults):
        lines.append(_NO_OVERLAP)
    return "\n".join(lines)


def _fixes_for_faults(finding: Finding) -> Iterator[str]:
    events = finding.history.events
    for fault in (event for event in events if isinstance(event, FaultFired)):
        target = events[fault.target - 1]
        if fault.kind in ("overlap", "pause"):
            yield _LOCK_FIX
        elif fault.kind == "sigterm":
            yield _SIGTERM_FIX
        elif fault.kind in _REPLY_FIXES:
            yield _REPLY_FIXES[fault.kind]
        elif any(isinstance(event, Reply) and event.is_bare and event.request == target.seq for event in events):
            yield "A 503 with no Retry-After may come from a gateway, after the write was applied."
        elif fault.kind == "machine_loss":
            yield _SYNC_FIX
        elif isinstance(target, FileWrite) and fault.kind == "disk_full":
            yield _DISK_FIX.format(path=one_line(target.path))
        elif isinstance(target, FileWrite):
            earlier = [event for event in events[: target.seq - 1] if isinstance(event, FileWrite)]
            is_torn = target.change == "write" and bool(earlier) and earlier[-1].path == target.path
            yield _RENAME_FIX.format(path=one_line(target.path)) if is_torn else _TRANSACTION_FIX


def _lost_job(finding: Finding) -> list[str]:
    events = finding.history.events
    was_idle = any(isinstance(event, WorkerExit) and event.idle_seconds for event in events)
    has_deleted = any(isinstance(event, Outbound) and event.role == "acknowledge" for event in events)
    return [_ACKNOWLEDGE_FIX] if finding.code == "FALSE_SUCCESS" and (was_idle or has_deleted) else []


def _for_rows(finding: Finding) -> list[str]:
    if finding.code not in ("DUPLICATE_EFFECT", "UNEXPECTED_EFFECT"):
        return [usual_fix(finding.code)]
    if any(isinstance(event, RowWrite) and event.is_redis for event in _attempts(finding)):
        return [_REDIS_FIX]
    name = _as_name(finding.effect or "")
    return [
        _ROW_FIX,
        "With indoubt's ledger in the same database, the function and its receipt share one transaction:",
        f'  @ledger.transactional(key="{name}:{{job_id}}")',
        f"  def {name}(connection, job_id): ...",
    ]


def _with_the_ledger(finding: Finding) -> list[str]:
    effect, provenance = finding.history.contract.effects.get(finding.effect or ""), finding.history.provenance
    if finding.patch is not None:
        return _patch(finding.patch, effect or EffectTerms())
    is_python = finding.site or provenance is None or any(name.endswith(".py") for name in provenance.sources)
    if finding.code not in LEDGER_MENDS or finding.effect is None or effect is None or not is_python:
        return []
    name, fields = _as_name(finding.effect), list(dict.fromkeys(map(_as_name, effect.identity or ["job_id"])))
    key = ":".join([name, *(f"{{{field}}}" for field in fields)])
    options = [f"key={json.dumps(key)}"]
    options += ["replay_safe=True"] * effect.honours_keys
    options += [f"reconcile=find_{name}"] * effect.has_lookup
    options += [f"settle={effect.settle:g}"] if effect.has_lookup and effect.settle else []
    options += [f"max_attempts={effect.max_attempts}"] if effect.max_attempts else []
    duties = ["send current().key as the idempotency key"] * effect.honours_keys + ["report InDoubt as unknown"]
    return [
        f"With indoubt's ledger, move the call into a function of its own, {' and '.join(duties)}:",
        f"  @ledger.effect({', '.join(options)})",
        f"  def {name}({', '.join(fields)}): ...",
    ]


def _patch(patch: str, effect: EffectTerms) -> list[str]:
    lines = [f"  {line}" for line in patch.splitlines()]
    if "@ledger.effect" not in "".join(line for line in lines if line.startswith("  +")):
        return ["This change does that:", *lines]
    lines.insert(0, "With indoubt's ledger, this change sends it at most once. Report InDoubt as unknown.")
    if re.search(r'key="\w*"', patch):
        lines.append("Add the job's own id to that key, or only the first job will ever act.")
    if effect.honours_keys:
        lines.append(
            "To have doubt settle itself, send current().key as the idempotency key, and add replay_safe=True."
        )
    return lines


def _as_name(text: str) -> str:
    name = re.sub(r"\W+", "_", text).strip("_").lower() or "field"
    return f"the_{name}" if keyword.iskeyword(name) or not name.isidentifier() else name


def _attempts(finding: Finding) -> list[Outbound]:
    return [
        event
        for event in finding.history.events
        if isinstance(event, Outbound)
        and (event.role, event.effects, event.identity) == ("write", [finding.effect], finding.identity)
    ]


def _sdk_retries(finding: Finding) -> list[str]:
    """A retry inside one call of the SDK is hidden from the agent's code, and so from a ledger."""
    if finding.code not in ("DUPLICATE_EFFECT", "BUDGET_EXCEEDED"):
        return []
    for attempt in _attempts(finding):
        if isinstance(attempt, HttpRequest) and attempt.key is None and attempt.sdk in RETRYING_SDKS:
            return [
                f"{attempt.sdk} sends a write again by itself, inside one call, where neither your code nor a ledger "
                "can see it. Turn that off, if you have not:",
                f"  {RETRYING_SDKS[attempt.sdk].switch}",
            ]
    return []


def _principle(finding: Finding) -> str:
    if finding.code == "DUPLICATE_EFFECT":
        effect = finding.history.contract.effects.get(finding.effect or "") or EffectTerms()
        attempts = _attempts(finding)
        if len(attempts) == 1:
            return _FALLBACK_FIX
        if effect.honours_keys or any(attempt.key for attempt in attempts):
            return _KEY_FIX
    return usual_fix(finding.code)


def usual_fix(code: Code) -> str:
    return FIXES.get(code, "The record lacks evidence, or contradicts itself. Look at the marked event.")
