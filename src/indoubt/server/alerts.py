"""Each change of state goes into an outbox, in the transaction that notes it, and leaves as a ledger effect.

An outbox sends one message at a time, which holds all that waits. So order is kept, and an outage ends in one message.
"""

import os
import time
from collections import Counter
from contextlib import suppress

import apprise
from msgspec import Struct
from msgspec.structs import replace

from indoubt.common.inputs import InputError
from indoubt.common.text import count, one_line
from indoubt.common.times import format_time
from indoubt.ledger import values
from indoubt.ledger.context import current
from indoubt.ledger.errors import LedgerError
from indoubt.ledger.ledger import Ledger
from indoubt.ledger.operation import Operation
from indoubt.server.health import Health, Outage
from indoubt.store.documents import Space
from indoubt.store.transactions import Transaction
from indoubt.watch.audit import Audit
from indoubt.watch.rules import HEALTHY

ALERTS_JOB = "indoubt-alerts"
MAX_LINES = 50
MAX_PAUSE_SECONDS = 900.0

_FOR_EVER = 10**9
_MOST_TITLE_CHARS = 200
_FRAME_BYTES = 100  # for the count of what is not listed, and for what a target puts around a title
_REFUSED = "This target refused an alert. See the status page."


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


class _NoteChanges(Operation[bool]):
    """False if another server has seen later, and so these states were not noted."""

    target: str
    as_of: float
    unwell: dict[str, tuple[str, str]]

    def decide(self, transaction: Transaction) -> bool:
        outbox = transaction.get(OUTBOXES, self.target) or Outbox()
        states = {name: state for name, (state, _) in self.unwell.items()}
        if states == outbox.unwell or self.as_of < outbox.as_of <= transaction.now:
            return states == outbox.unwell
        changes = [(name, *news) for name, news in self.unwell.items() if outbox.unwell.get(name) != news[0]]
        changes += [(name, "OK", f"was {was}") for name, was in outbox.unwell.items() if name not in states]
        when = format_time(self.as_of)
        lines = (one_line(f"{name} is {state}: {detail[:300]} ({when})") for name, state, detail in changes)
        counts = Counter(outbox.counts) + Counter(state for _, state, _ in changes)
        waiting = (*outbox.lines, *lines)[-MAX_LINES:]
        changed = replace(outbox, as_of=self.as_of, unwell=states, lines=waiting, counts=dict(counts))
        transaction.put(OUTBOXES, self.target, changed)
        return True


class _TakeLetter(Operation[Letter | None]):
    """The pause is booked before the try, so that a server that dies in every send cannot flood either."""

    target: str
    first_pause: float
    most_bytes: int

    def decide(self, transaction: Transaction) -> Letter | None:
        outbox = transaction.get(OUTBOXES, self.target) or Outbox()
        if transaction.now < outbox.not_before or not (outbox.sending or outbox.lines):
            return None
        if outbox.sending is None:
            outbox = replace(outbox, sending=_compose(outbox, self.most_bytes), lines=(), counts={})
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


def _compose(outbox: Outbox, most_bytes: int) -> Letter:
    """With as many of the newest lines as the target takes."""
    total, lines = sum(outbox.counts.values()), outbox.lines
    summary = ", ".join(f"{number} {state}" for state, number in outbox.counts.items())
    title = lines[0].partition(": ")[0][:_MOST_TITLE_CHARS] if total == 1 else f"{total} changes: {summary}"
    while len(lines) > 1 and len("\n".join([title, *lines]).encode()) > most_bytes - _FRAME_BYTES:
        lines = lines[1:]
    if total > len(lines):
        lines = (f"{count(total - len(lines), 'earlier change')} not listed; see the status page.", *lines)
    return Letter(os.urandom(8).hex(), f"indoubt: {title}", "\n".join(lines), is_bad=set(outbox.counts) != {"OK"})


class Target:
    def __init__(self, url: str, ledger: Ledger, first_pause: float) -> None:
        self.id = values.digest(url)[:16]  # the URL holds a secret, so it is never stored
        self._backend, self._first_pause = ledger.backend, first_pause
        if (service := apprise.Apprise.instantiate(url)) is None:
            raise InputError(f"alerts: apprise cannot use the URL that starts with {url.partition('://')[0][:20]!r}")
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # which sends too long a message as it is
            service.overflow_mode = apprise.OverflowMode.TRUNCATE
        self._apprise, self._most_bytes = (
            apprise.Apprise(service),
            service.body_maxlen if service.body_maxlen > 0 else _FOR_EVER,
        )
        self._told_outage: Outage | None = None
        self._outage_pause, self._outage_due = first_pause, 0.0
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

    def note(self, audit: Audit, as_of: float) -> bool:
        """Whether the target has been told of these states, or will be."""
        unwell = {f"job {job.job}": (str(job.state), job.detail) for job in audit.jobs if job.state not in HEALTHY}
        for doubt in audit.effects_in_doubt:
            if doubt.is_running and doubt.job == ALERTS_JOB:  # a slow alert must not cause another
                continue
            unwell[f"effect {doubt.key} of {doubt.job}"] = "IN_DOUBT", f"since {format_time(doubt.since)}"
        for letter in audit.dead_letters:
            unwell[f"message {letter.key} of {letter.job}"] = "DEAD_LETTER", f"in the queue {letter.queue}"
        if audit.clock.problem is not None:
            unwell["the clock"] = "UNREADABLE", audit.clock.problem
        return self._backend.perform(_NoteChanges(self.id, as_of, unwell))

    def deliver(self) -> None:
        if letter := self._backend.perform(_TakeLetter(self.id, self._first_pause, self._most_bytes)):
            with suppress(LedgerError):  # it stays in the outbox, and on the status page as in doubt
                self._send(self.id, letter)
                self._backend.perform(_NoteSent(self.id, letter))

    def tell_of_outage(self, health: Health) -> None:
        """Straight to the target, since the outbox is in the database."""
        outage = health.outage
        if outage is None or outage == self._told_outage or time.monotonic() < self._outage_due:
            return
        title, body = outage.describe()
        if self._post(f"indoubt: {title}", body, is_bad=outage.ended is None):
            self._told_outage, self._outage_pause = outage, self._first_pause
        else:
            self._outage_due = time.monotonic() + self._outage_pause
            self._outage_pause = min(2 * self._outage_pause, MAX_PAUSE_SECONDS)

    def _notify(self, target: str, letter: Letter) -> None:
        if self._post(letter.title, letter.body, is_bad=letter.is_bad):
            return
        # A target that takes plain words, and again not these, will never take them. They must not hold up the rest.
        is_hopeless = current().attempt > 1 and self._post("indoubt", _REFUSED, is_bad=True)
        if not is_hopeless:
            raise ConnectionError
        self._post(letter.title, letter.body, is_bad=letter.is_bad)  # in case it has only just come back

    def _post(self, title: str, body: str, *, is_bad: bool) -> bool:
        kind = apprise.NotifyType.FAILURE if is_bad else apprise.NotifyType.SUCCESS
        return bool(self._apprise.notify(body, title, kind, body_format=apprise.NotifyFormat.TEXT))
