"""`indoubt ledger`."""

import getpass
import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, cast

import msgspec

from indoubt.checker.ledger_audit import audit_ledger
from indoubt.common.durations import format_duration
from indoubt.common.inputs import InputError
from indoubt.common.text import count, one_line, print_json, print_json_list, print_table
from indoubt.common.times import format_time
from indoubt.history.ledger import Effect, Entry, Grant
from indoubt.history.report import Violation
from indoubt.ledger.backend import default_database
from indoubt.ledger.context import service_key
from indoubt.ledger.errors import Denied
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.owners import describe_owner
from indoubt.ledger.queue import Delivery
from indoubt.ledger.tables import read_snapshot
from indoubt.store.base import StoreError
lazy from indoubt.ledger.remote import RemoteBackend


def run(args: Namespace) -> int:
    location = args.db or default_database()
    try:
        # A mistyped path must not pass for an empty ledger. Only a grant may come before the first effect.
        with Ledger(location, create=args.action == "grant") as ledger:
            return _ACTIONS[args.action](ledger, args) or 0
    except (StoreError, Denied, LookupError, ValueError) as error:
        raise InputError(str(error)) from None


def _list(ledger: Ledger, args: Namespace) -> None:
    if args.grants:
        _print_grants([grant for grant in ledger.backend.grants() if args.job in (None, grant.job)], args)
        return
    if args.dead:
        _print_dead_letters([letter for letter in ledger.dead_letters() if args.job in (None, letter.job)], args)
        return
    effects = ledger.effects(job=args.job, state=args.state)
    if args.json:
        print_json_list(map(_effect_fields, effects))
    else:
        rows = ((each.state, each.job, each.key, each.attempts, format_time(each.updated)) for each in effects)
        print_table(("STATE", "JOB", "KEY", "ATTEMPTS", "UPDATED"), rows)


def _show(ledger: Ledger, args: Namespace) -> None:
    effect = _find(ledger, args)
    entries = list(ledger.log(effect.key, job=effect.job))
    fields = _effect_fields(effect)
    if args.json:
        print_json(fields | {"log": entries})
        return
    for name, value in (fields | {"updated": format_time(effect.updated)}).items():
        print(f"{name + ':':<12} {one_line(value if isinstance(value, str) else msgspec.json.encode(value).decode())}")
    print()
    print_table(
        ("TIME", "STEP", "STATUS", "DETAIL"), ((format_time(e.time), e.step, e.status, _detail(e)) for e in entries)
    )


def _resolve(ledger: Ledger, args: Namespace) -> None:
    if args.result is not None and not args.committed:
        raise InputError("--result goes with --committed")
    try:
        result = msgspec.json.decode(args.result or "null")
    except msgspec.DecodeError as error:
        raise InputError(f"--result: {error}. A string needs its own quotes: --result '\"re_123\"'") from None
    job, subject = _find(ledger, args).job, ledger.backend.subject or getpass.getuser()
    effect = ledger.resolve(args.key, committed=args.committed, result=result, job=job, subject=subject, note=args.note)
    _say(args, _effect_fields(effect), f"{effect.key} of job {effect.job} is now {effect.state}.")


def _grant(ledger: Ledger, args: Namespace) -> None:
    expires: str | datetime | None = args.expires
    if args.expires and re.match(r"\d{4}-", args.expires):
        expires = datetime.fromisoformat(args.expires.upper())
        if expires.tzinfo is None:
            raise InputError(f"--expires: {args.expires} needs a time zone, as in {expires.isoformat()}Z")
    names = ("subject", "actions", "resources", "job", "issuer", "delegations", "parent", "id")
    grant = ledger.grant(expires=expires, **{name: getattr(args, name) for name in names})
    _say(args, grant, grant.id)


def _revoke(ledger: Ledger, args: Namespace) -> None:
    if (args.grant is None) == (args.job is None):
        raise InputError("name either a grant, or a job with --job")
    ledger.revoke(args.grant, job=args.job, note=args.note)
    what = f"grant {args.grant}" if args.grant else f"job {args.job}"
    _say(args, {"revoked": args.grant or args.job}, f"Revoked {what}. What it has already done stays done.")


def _redeliver(ledger: Ledger, args: Namespace) -> None:
    letter = next((letter for letter in ledger.dead_letters() if letter.id == args.id), None)
    if letter is None:
        raise InputError(f"no dead letter has the id {args.id!r}; `indoubt ledger list --dead` lists them")
    ledger.redeliver(letter)
    _say(args, {"redelivered": letter.id}, f"{letter.key} of job {letter.job} is waiting in {letter.queue} again.")


def _audit(ledger: Ledger, args: Namespace) -> int:
    findings = _findings(ledger)
    in_doubt = sum(1 for _ in ledger.effects(state="in_doubt"))
    running, dead_letters = list(ledger.effects(state="running")), list(ledger.dead_letters())
    if args.json:
        unfinished = {"running": list(map(_effect_fields, running)), "dead_letters": dead_letters}
        summary = {"clean": not findings, "in_doubt": in_doubt, "findings": findings}
        print_json(summary | {name: items for name, items in unfinished.items() if items})
        return int(bool(findings))
    for finding in findings:
        print(f"{finding.code}  {one_line(finding.message)}")
    for effect in running:
        age = format_duration(ledger.backend.now() - effect.updated)
        owner = describe_owner(effect.running.owner if effect.running else "")
        print(one_line(f"RUNNING  {effect.key} of job {effect.job}, for {age}, in {owner}"))
    verdict = count(len(findings), "finding") if findings else "Clean: the tables are what the log implies"
    dead = f" {count(len(dead_letters), 'dead letter')}; see `indoubt ledger list --dead`." if dead_letters else ""
    print(f"{verdict}. {count(in_doubt, 'effect')} in doubt.{dead}")
    return int(bool(findings))


def _findings(ledger: Ledger) -> list[Violation]:
    if isinstance(ledger.backend, RemoteBackend):
        return cast(list[Violation], ledger.backend.client.get("ledger/audit", list[Violation], is_slow=True))
    with ledger.backend.store.snapshot() as reader:
        return list(audit_ledger(read_snapshot(reader)))


def _backup(ledger: Ledger, args: Namespace) -> None:
    name = ledger.backup(args.destination)
    _say(args, {"backup": name}, f"Copied the ledger to {name}.")


def _prune(ledger: Ledger, args: Namespace) -> None:
    pruned = ledger.prune(args.older_than)
    _say(args, {"pruned": pruned}, f"Pruned {count(pruned, 'effect')}. Their keys can never run again.")


def _find(ledger: Ledger, args: Namespace) -> Effect:
    if effect := ledger.find(args.key, job=args.job):
        return effect
    matches = [] if args.job else [effect for effect in ledger.effects() if effect.key == args.key]
    if len(matches) == 1:
        return matches[0]
    jobs = ", ".join(effect.job for effect in matches[:10])
    raise InputError(f"choose one of these with --job: {jobs}" if matches else f"no effect has the key {args.key!r}")


def _effect_fields(effect: Effect) -> dict[str, Any]:
    fields = {
        name: getattr(effect, name) for name in ("job", "key", "state", "action", "attempts", "updated", "digest")
    }
    fields["service_key"] = service_key(effect)
    return fields | {name: msgspec.Raw(getattr(effect, name) or "null") for name in ("payload", "result")}


def _print_grants(grants: Iterable[Grant], args: Namespace) -> None:
    if args.json:
        print_json(grants)
        return
    rows = (
        (
            g.id,
            g.job,
            g.subject,
            ",".join(g.actions),
            ",".join(g.resources),
            "revoked" if g.revoked else format_time(g.expires),
        )
        for g in grants
    )
    print_table(("GRANT", "JOB", "SUBJECT", "ACTIONS", "RESOURCES", "UNTIL"), rows)


def _print_dead_letters(letters: list[Delivery], args: Namespace) -> None:
    if args.json:
        print_json(letters)
    else:
        rows = ((each.id, each.queue, each.job, each.key, each.number) for each in letters)
        print_table(("MESSAGE", "QUEUE", "JOB", "KEY", "DELIVERIES"), rows)


def _detail(entry: Entry) -> str:
    facts = {name: getattr(entry, name) for name in ("attempt", "subject", "reason", "note")}
    return " ".join(f"{name}={value}" for name, value in facts.items() if value is not None)


def _say(args: Namespace, value: object, words: str) -> None:
    if args.json:
        print_json(value)
    else:
        print(one_line(words))


_ACTIONS: dict[str, Callable[[Ledger, Namespace], int | None]] = {
    "list": _list,
    "show": _show,
    "resolve": _resolve,
    "grant": _grant,
    "revoke": _revoke,
    "redeliver": _redeliver,
    "audit": _audit,
    "backup": _backup,
    "prune": _prune,
}
