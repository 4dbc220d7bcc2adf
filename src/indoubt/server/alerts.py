"""Each change of state goes into an outbox, in the transaction that notes it, and leaves as a ledger effect.

An outbox sends one message at a time, which holds all that waits. So order is kept, and an outage ends in one message.
"""

import os
from collections import Counter
from contextlib import suppress

import apprise
from msgspec import Struct
from msgspec.structs import replace

from indoubt.common.inputs import InputError
from indoubt.common.text import count, one_line
from indoubt.common.times import format_time
from indoubt.ledger import values
from indoubt.ledger.errors import LedgerError
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.operation import Operation
from indoubt.store.documents import Space
from indoubt.store.transactions import Transaction
from indoubt.watch.audit import Audit
from indoubt.watch.rules import HEALTHY

ALERTS_JOB = "indoubt-alerts"
MAX_LINES = 50
MAX_PAUSE_SECONDS = 900.0

_FOR_EVER = 10**9


class Letter(Struct, frozen=True):
    id: str
    title: str
    body: str
    is_bad: bool


class Outbox(Struct, frozen=True, kw_only=True):
    as_of: float = 0
    unwell: dict[str, str] = {}  # what the target has been told, or will be
    lines: tuple[str, ...] = ()
    counts: dict[str, int] = {}  # of the waiting changes by their new state, also those that have no line
    sending: Letter | None = None
    tries: int = 0
    not_before: float = 0


OUTBOXES = Space("alerts", Outbox)


class _NoteChanges(Operation[None]):
    target: str
    as_of: float
    unwell: dict[str, tuple[str, str]]

    def decide(self, transaction: Transaction) -> None:
        outbox = transaction.get(OUTBOXES, self.target) or Outbox()
        states = {name: state for name, (state, _) in self.unwell.items()}
        if states == outbox.unwell or self.as_of < outbox.as_of <= transaction.now:  # another server saw later
            return
        changes = [(name, *news) for name, news in self.unwell.items() if outbox.unwell.get(name) != news[0]]
        changes += [(name, "OK", f"was {was}") for name, was in outbox.unwell.items() if name not in states]
        when = format_time(self.as_of)
        lines = (one_line(f"{name} is {state}: {detail[:300]} ({when})") for name, state, detail in changes)
        counts = Counter(outbox.counts) + Counter(state for _, state, _ in changes)
        waiting = (*outbox.lines, *lines)[-MAX_LINES:]
        changed = replace(outbox, as_of=self.as_of, unwell=states, lines=waiting, counts=dict(counts))
        transaction.put(OUTBOXES, self.target, changed)


class _TakeLetter(Operation[Letter | None]):
    """The pause is booked before the try, so that a server that dies in every send cannot flood either."""

    target: str
    first_pause: float

    def decide(self, transaction: Transaction) -> Letter | None:
        outbox = transaction.get(OUTBOXES, self.target) or Outbox()
        if transaction.now < outbox.not_before or not (outbox.sending or outbox.lines):
            return None
        if outbox.sending is None:
            outbox = replace(outbox, sending=_compose(outbox), lines=(), counts={})
        pause = min(self.first_pause * 2 ** min(outbox.tries, 20), MAX_PAUSE_SECONDS)
        outbox = replace(outbox, tries=outbox.tries + 1, not_before=transaction.now + pause)
        transaction.put(OUTBOXES, self.target, outbox)
        return outbox.sending


class _NoteSent(Operation[None]):
    target: str
    letter: Letter

    def decide(self, transaction: Transaction) -> None:
        if (outbox := transaction.get(OUTBOXES, self.target)) and outbox.sending == self.letter:
            transaction.put(OUTBOXES, self.target, replace(outbox, sending=None, tries=0, not_before=0))


def _compose(outbox: Outbox) -> Letter:
    total, lines = sum(outbox.counts.values()), outbox.lines
    summary = ", ".join(f"{number} {state}" for state, number in outbox.counts.items())
    if total > len(lines):
        lines = (f"{count(total - len(lines), 'earlier change')} not listed; see the status page.", *lines)
    title = lines[0].partition(": ")[0] if total == 1 else f"{total} changes: {summary}"
    return Letter(os.urandom(8).hex(), f"indoubt: {title}", "\n".join(lines), is_bad=set(outbox.counts) != {"OK"})


class Target:
    def __init__(self, url: str, ledger: Ledger, first_pause: float) -> None:
        self.id = values.digest(url)[:16]  # the URL holds a secret, so it is never stored
        self._backend, self._first_pause = ledger.backend, first_pause
        self._apprise = apprise.Apprise()
        if not self._apprise.add(url):
            raise InputError(f"alerts: apprise cannot use the URL that starts with {url.partition('://')[0][:20]!r}")
        # Few targets know idempotency keys. An alert that comes twice after a crash is better than one that is lost.
        self._send = ledger.effect(
            key="{target}:{letter.id}",
            job=ALERTS_JOB,
            action="alert",
            replay_safe=True,
            key_lifetime=_FOR_EVER,
            max_attempts=_FOR_EVER,
            retries=0,
            exclude=["self"],
        )(self._notify)

    def note(self, audit: Audit, as_of: float) -> None:
        unwell = {f"job {job.job}": (str(job.state), job.detail) for job in audit.jobs if job.state not in HEALTHY}
        for doubt in audit.effects_in_doubt:
            if doubt.is_running and doubt.job == ALERTS_JOB:  # a slow alert must not cause another
                continue
            unwell[f"effect {doubt.key} of {doubt.job}"] = "IN_DOUBT", f"since {format_time(doubt.since)}"
        for letter in audit.dead_letters:
            unwell[f"message {letter.key} of {letter.job}"] = "DEAD_LETTER", f"in the queue {letter.queue}"
        self._backend.perform(_NoteChanges(self.id, as_of, unwell))

    def deliver(self) -> None:
        if letter := self._backend.perform(_TakeLetter(self.id, self._first_pause)):
            with suppress(LedgerError):  # it stays in the outbox, and on the status page as in doubt
                self._send(self.id, letter)
                self._backend.perform(_NoteSent(self.id, letter))

    def _notify(self, target: str, letter: Letter) -> None:
        kind = apprise.NotifyType.FAILURE if letter.is_bad else apprise.NotifyType.SUCCESS
        if not self._apprise.notify(letter.body, letter.title, kind, body_format=apprise.NotifyFormat.TEXT):
            raise ConnectionError
