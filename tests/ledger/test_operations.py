"""Each operation on a clock that stands still: its whole reply, what it stores, and what it logs."""

import math

import pytest
from ledgers import audit
from msgspec.structs import replace

from indoubt import Ledger
from indoubt.history.ledger import Attempt, Effect, Entry, Grant, Message, Request
from indoubt.ledger.attempts import Finish, Limits, Reconcile, Renew, Resolve, Ruling, Start
from indoubt.ledger.authority import FindGrant, Issue, RevokeGrant, RevokeJob, denied
from indoubt.ledger.operation import Caller
from indoubt.ledger.owners import own_name
from indoubt.ledger.queue import Acknowledge, Begin, Claim, Commit, CommitReceipt, Decision, Delivery, Lookup
from indoubt.ledger.tables import EFFECTS, queue_space
from indoubt.ledger.values import digest

PAYLOAD, OTHER = '{"amount":40}', '{"amount":41}'
DIGEST = digest(PAYLOAD)
LIMITS = Limits(lease=30, max_attempts=3)
REPLAY_SAFE = replace(LIMITS, key_lifetime=500)
AGENT = Caller("A", "agent", "child")
ROOT = Grant(
    id="root",
    issuer="ops",
    subject="lead",
    job="A",
    actions=("*", "read"),
    resources=("e*",),
    expires=900,
    delegations=1,
)
CHILD = replace(
    ROOT, id="child", issuer="lead", subject="agent", actions=("send", "read"), delegations=0, parent="root"
)
ASKED = {"subject": "agent", "grant": "child", "action": "send", "resource": "emails", "digest": DIGEST}
BLANK = Effect(
    job="A", key="k", action="send", resource="emails", state="not_applied", digest=DIGEST, updated=100, payload=PAYLOAD
)
REQUEST = Request(id="q1", job="A", key="k", payload=PAYLOAD, **ASKED)
RECEIPT = CommitReceipt("m1", "A", "k", DIGEST, {"amount": 40}, None)


class Desk:
    """Performs operations at the time `now`, and keeps what the last one logged."""

    def __init__(self, backend):
        self.backend, self.now, self.logged, self._position = backend, 100, [], 0
        backend.store.now = lambda: self.now

    def __call__(self, operation, at=None):
        self.now = at or self.now
        reply = self.backend.perform(operation)
        fresh = list(self.backend.log(None, None, self._position))
        self.logged, self._position = [entry for _, entry in fresh], fresh[-1][0] if fresh else self._position
        return reply

    def entry(self, step, status, key="k", **facts):
        return Entry(time=self.now, step=step, status=status, job="A", key=key, **facts)

    def record(self):
        return EFFECTS.decode(self.backend.store.read(EFFECTS.name, "A\x1fk")[1])

    def is_due_at(self, moment, space=EFFECTS):
        due = self.backend.store.due
        return (len(due(space.name, moment - 0.5, 9)), len(due(space.name, moment, 9))) == (0, 1)

    def is_never_due(self, space=EFFECTS):
        return not self.backend.store.due(space.name, math.inf, 9)


@pytest.fixture
def desk(tmp_path):
    with Ledger(tmp_path / "effects.db") as ledger:
        desk = Desk(ledger.backend)
        assert (desk(Issue(ROOT)), desk(Issue(CHILD))) == (None, None)
        yield desk
        assert audit(ledger) == []


def start(token="t1", limits=LIMITS, payload=PAYLOAD, caller=AGENT, owner="far", **more):
    return Start(caller, "k", "send", "emails", payload, digest(payload), '{"why":1}', limits, owner, token, **more)


def finish(outcome, attempt=1, **more):
    return Finish("A", "k", f"t{attempt}", attempt, DIGEST, outcome, **more)


def reconcile(answer, asked=100, settle=None, attempts=1, digest=DIGEST, **more):
    return Reconcile("A", "k", digest, attempts, asked, settle, answer, **more)


def test_an_attempt_runs_renews_commits_and_is_replayed(desk):
    running = replace(
        BLANK,
        state="running",
        ignored='{"why":1}',
        attempts=1,
        running=Attempt(token="t1", owner="far", lease_until=130),
        budget_since=100,
        budget_spent=1,
    )
    assert desk(start()) == Ruling("STARTED", 100, running)
    assert desk.logged == [desk.entry("call", "STARTED", attempt=1, **ASKED)]
    assert desk.is_due_at(130)
    assert (desk(start(), at=101), desk.logged) == (Ruling("STARTED", 101, running), [])
    assert (desk(start("t2"), at=129), desk.logged) == (Ruling("WAIT", 129, running), [])
    assert desk(start("t2", payload=OTHER)) == Ruling("CONFLICT", 129, running)
    assert desk(Renew("A", "k", "t2", 30)) is False
    assert desk(Renew("A", "k", "t1", 30)) is True
    assert desk.record() == replace(running, running=replace(running.running, lease_until=159))
    assert desk.is_due_at(159)
    assert desk(finish("COMMITTED", result="7"), at=140) is True
    assert desk.logged == [desk.entry("finish", "COMMITTED", attempt=1)]
    assert desk.is_never_due()
    assert desk(Renew("A", "k", "t1", 30)) is False
    committed = replace(BLANK, state="committed", updated=140, attempts=1, result="7")
    assert desk(start("t2"), at=150) == Ruling("REPLAY", 150, committed)
    assert desk.logged == [desk.entry("call", "REPLAY", **ASKED)]


def test_news_of_a_key_that_was_never_started_changes_nothing(desk):
    assert desk(Renew("A", "k", "t1", 30)) is False
    assert (desk(finish("COMMITTED")), desk.logged) == (False, [])
    assert (desk(reconcile("FOUND")), desk.logged) == (None, [])
    with pytest.raises(LookupError, match=r"^job 'A' has no effect with the key 'k'$"):
        desk(Resolve("A", "k", True))


def test_an_attempt_that_was_not_applied_keeps_its_budget_and_may_be_corrected(desk):
    desk(start())
    desk(finish("NOT_APPLIED", error="NotApplied"), at=110)
    assert desk.logged == [desk.entry("finish", "NOT_APPLIED", attempt=1, note="NotApplied")]
    refused = replace(BLANK, updated=110, attempts=1, budget_since=100, budget_spent=1, key_is_spent=True)
    assert desk.is_never_due()
    assert desk(start("t2", may_attempt=False)) == Ruling("NOT_APPLIED", 110, refused)
    assert desk(start("t2", replace(LIMITS, max_attempts=1))) == Ruling("EXHAUSTED", 110, refused)
    assert desk(start("t2", replace(LIMITS, deadline=20)), at=120) == Ruling("EXHAUSTED", 120, refused)
    record = desk(start("t2", replace(LIMITS, deadline=21), OTHER)).record
    assert (record.payload, record.attempts, record.budget_since, record.budget_spent) == (OTHER, 2, 100, 2)


@pytest.mark.parametrize("noticed_at", [130, 150])
def test_doubt_dates_from_the_end_of_the_lease(desk, noticed_at):
    running = desk(start()).record
    doubt = replace(running, state="in_doubt", running=None, doubtful=(1,), doubt_since=130, updated=noticed_at)
    assert desk(start("t2"), at=noticed_at) == Ruling("IN_DOUBT", noticed_at, doubt)
    assert desk.logged == [desk.entry("lapse", "IN_DOUBT", attempt=1), desk.entry("call", "IN_DOUBT", **ASKED)]
    assert desk.is_due_at(130)


def test_a_worker_that_is_known_dead_is_not_waited_for(desk, monkeypatch):
    desk(start(owner=own_name()))
    assert desk(start("t2"), at=105).status == "WAIT"
    monkeypatch.setattr("indoubt.ledger.attempts.is_dead", lambda owner, token: (owner, token) == (own_name(), "t1"))
    ruling = desk(start("t2"))
    assert (ruling.status, ruling.record.doubt_since) == ("IN_DOUBT", 105)


def test_doubt_is_sent_again_only_while_the_service_knows_the_key(desk):
    desk(start(limits=REPLAY_SAFE))
    desk(finish("IN_DOUBT"), at=110)
    doubt = desk.record()
    assert (doubt.doubtful, doubt.doubt_since, doubt.key_expires) == ((1,), 110, 600)
    for held_back in (
        start("t2"),
        start("t2", REPLAY_SAFE, may_attempt=False),
        start("t2", replace(REPLAY_SAFE, max_attempts=1)),
        start("t2", replace(REPLAY_SAFE, deadline=10)),
    ):
        assert desk(held_back) == Ruling("IN_DOUBT", 110, doubt)
    resent = desk(start("t2", REPLAY_SAFE), at=599).record
    assert (resent.state, resent.updated, resent.key_expires) == ("running", 599, 600)
    assert desk.logged == [desk.entry("call", "STARTED", attempt=2, reason="replay_safe", **ASKED)]
    desk(finish("NOT_APPLIED", 2))
    assert (desk.record().state, desk.record().doubtful) == ("in_doubt", (1,))
    assert desk(start("t3", REPLAY_SAFE), at=600).status == "IN_DOUBT"


def test_a_late_success_waits_for_the_newer_attempt_and_is_then_final(desk):
    desk(start(limits=REPLAY_SAFE))
    running = desk(start("t2", REPLAY_SAFE), at=130).record
    assert desk(finish("COMMITTED", result="7")) is False
    assert desk.logged == [desk.entry("finish", "COMMITTED", attempt=1, reason="late", digest=DIGEST)]
    assert desk.record() == replace(running, succeeded=True, result="7")
    assert desk.is_due_at(160)
    desk(finish("IN_DOUBT", 2))
    committed = replace(BLANK, state="committed", updated=130, attempts=2, result="7")
    assert desk.record() == committed
    assert desk(finish("COMMITTED", result="8"), at=140) is False
    assert desk(reconcile("FOUND", attempts=2, result="9")) == desk.record() == committed


def test_each_attempt_ends_only_its_own_doubt(desk):
    desk(start(limits=REPLAY_SAFE))
    desk(start("t2", REPLAY_SAFE), at=130)
    desk(finish("IN_DOUBT"), at=170)
    desk(start("t3"), at=180)
    assert (desk.record().doubtful, desk.record().doubt_since) == ((1, 2), 170)
    desk(finish("NOT_APPLIED", 2))
    assert desk.record().doubtful == (1,)
    desk(finish("NOT_APPLIED", 1))
    assert desk.record().state == "not_applied"


def test_a_late_success_of_a_payload_that_was_since_corrected_is_doubt(desk):
    desk(start())
    desk(Resolve("A", "k", False), at=130)
    desk(start("t2", payload=OTHER))
    desk(finish("NOT_APPLIED", 2))
    desk(finish("COMMITTED", result="7"))
    assert (desk.record().state, desk.record().result) == ("in_doubt", None)


def test_absent_settles_only_the_attempt_that_was_asked_about_once_it_is_old_enough(desk):
    desk(start(limits=REPLAY_SAFE))
    desk(start("t2", REPLAY_SAFE), at=130)
    assert desk(reconcile("ABSENT", 900, 10, 2)).state == "running"
    desk(finish("IN_DOUBT", 2))
    doubt = desk.record()
    for report in (
        reconcile("ABSENT", 139, 10, 2),
        reconcile("ABSENT", 140, None, 2),
        reconcile("ABSENT", 140, 10, 1),
        reconcile("FAILED", 140, 10, 2),
        reconcile("FOUND", 140, 10, 2, "other"),
    ):
        assert desk(report) == doubt
        assert desk.logged == [desk.entry("reconcile", report.answer, attempt=report.attempts, digest=report.digest)]
    assert desk(reconcile("ABSENT", 140, 10, 2)) == replace(doubt, state="not_applied", doubtful=(), ignored=None)
    assert desk.logged == [desk.entry("reconcile", "SETTLED", attempt=2, digest=DIGEST)]
    assert desk(reconcile("FOUND", attempts=2, result="7")) == replace(
        BLANK, state="committed", updated=130, attempts=2, result="7"
    )


def test_a_person_resolves_what_they_saw_and_nothing_that_runs_or_is_committed(desk):
    desk(start())
    with pytest.raises(ValueError, match=r"^k is running, and so cannot be resolved: .* stop its worker first$"):
        desk(Resolve("A", "k", True))
    with pytest.raises(ValueError, match=r"^k has been attempted again since; look at it once more$"):
        desk(Resolve("A", "k", True, attempts=0), at=130)
    committed = replace(BLANK, state="committed", updated=130, attempts=1, result="7")
    assert desk(Resolve("A", "k", True, "7", "ann", "seen in the shop", 1)) == committed
    assert desk.logged[1:] == [desk.entry("resolve", "COMMITTED", subject="ann", note="seen in the shop")]
    assert (desk(Resolve("A", "k", True, "8")), desk.logged) == (committed, [])
    with pytest.raises(ValueError, match=r"^k is committed, and so cannot be resolved$"):
        desk(Resolve("A", "k", False))


def test_not_applied_by_a_persons_word_renews_attempts_and_time(desk):
    tight = Limits(lease=30, max_attempts=1, deadline=10)
    desk(start(limits=tight))
    assert desk(Resolve("A", "k", False), at=200).state == "not_applied"
    record = desk(start("t2", tight)).record
    assert (record.state, record.attempts, record.budget_since, record.budget_spent) == ("running", 2, 200, 1)


@pytest.mark.parametrize(
    ("lapse", "reason"), [(RevokeJob("A"), "REVOKED"), (RevokeGrant("root"), "REVOKED"), (FindGrant("root"), "EXPIRED")]
)
def test_a_former_holder_is_told_of_doubt_and_starts_nothing(desk, lapse, reason):
    desk(start(limits=REPLAY_SAFE), at=800)
    desk(finish("IN_DOUBT"))
    desk(lapse, at=900 if reason == "EXPIRED" else 899)
    assert desk(start("t2", REPLAY_SAFE)) == Ruling("IN_DOUBT", desk.now, desk.record(), reason)
    assert desk(start("t2", caller=Caller("A", "lead", "child"))) == Ruling(
        "DENIED", desk.now, None, "SUBJECT_MISMATCH"
    )
    desk(Resolve("A", "k", False))
    assert desk(start("t2")) == Ruling("DENIED", desk.now, None, reason)
    assert desk.logged == [desk.entry("call", "DENIED", reason=reason, **ASKED)]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"grant": None}, "NO_GRANT"),
        ({"grant": "other"}, "NO_GRANT"),
        ({"subject": "lead"}, "SUBJECT_MISMATCH"),
        ({"job": "B"}, "SCOPE_MISMATCH"),
        ({"action": "sendall"}, "SCOPE_MISMATCH"),
        ({"resource": "letters"}, "SCOPE_MISMATCH"),
    ],
)
def test_a_request_beyond_its_grant_is_denied_and_not_kept(desk, change, reason):
    assert desk(Begin(replace(REQUEST, **change))) == Decision("DENIED", reason)
    assert desk.logged == [replace(desk.entry("begin", "DENIED", request="q1", reason=reason, **ASKED), **change)]
    with pytest.raises(LookupError, match=r"^no request has the id 'q1'; `begin` gives one$"):
        desk(Commit("q1", "m1"))


def test_a_job_without_grants_needs_none_until_it_is_revoked(desk):
    request = replace(REQUEST, job="B", grant=None)
    assert desk(Begin(request)).status == "PENDING"
    desk(RevokeJob("B"))
    assert desk(Begin(request)) == Decision("DENIED", "REVOKED")
    assert desk(Lookup(Caller("B"), "k")) == Decision("ABSENT")


def test_a_denial_says_what_was_denied_and_why():
    error = denied("EXPIRED", "refund:A-17", "A", "k")
    assert (str(error), vars(error)) == (
        "refund:A-17 was denied (EXPIRED): the grant has expired",
        {"key": "k", "job": "A", "reason": "EXPIRED"},
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"parent": "other"}, "NO_GRANT"),
        ({"issuer": "agent"}, "SUBJECT_MISMATCH"),
        ({"job": "B"}, "SCOPE_MISMATCH"),
        ({"delegations": 1}, "SCOPE_MISMATCH"),
        ({"resources": ("emails", "*")}, "SCOPE_MISMATCH"),
        ({"expires": 901}, "SCOPE_MISMATCH"),
        ({"expires": None}, "SCOPE_MISMATCH"),
    ],
)
def test_a_wider_delegation_is_logged_and_not_kept(desk, change, reason):
    wider = replace(CHILD, id="wider", **change)
    assert desk(Issue(wider)) == reason
    assert desk.logged == [replace(desk.entry("grant", "DENIED", None, issued=wider, reason=reason), job=wider.job)]
    assert desk(FindGrant("wider")) is None


def test_a_grant_is_issued_once_and_revoked_once(desk):
    assert desk.logged == [desk.entry("grant", "GRANTED", None, issued=CHILD)]
    for revocation, grant in ((RevokeGrant("root", "left"), "root"), (RevokeJob("A", "left"), None)):
        desk(revocation)
        assert desk.logged == [desk.entry("revoke", "REVOKED", None, grant=grant, note="left")]
        assert (desk(revocation), desk.logged) == (None, [])
    assert (desk(Issue(replace(ROOT, expires=999))), desk.logged) == (None, [])
    assert desk(FindGrant("root")) == replace(ROOT, revoked=True)
    assert desk(Issue(replace(CHILD, id="late"))) == "REVOKED"
    with pytest.raises(ValueError, match=r"^another grant already has the id 'root'$"):
        desk(Issue(replace(ROOT, subject="other")))
    with pytest.raises(LookupError, match=r"^no grant has the id 'other'$"):
        desk(RevokeGrant("other"))


def test_a_request_is_begun_once_and_committed_once(desk):
    assert desk(Begin(REQUEST)) == Decision("PENDING", request="q1")
    assert desk.logged == [desk.entry("begin", "PENDING", request="q1", **ASKED)]
    assert (desk(Begin(REQUEST)), desk.logged) == (Decision("PENDING", request="q1"), [])
    assert desk(Commit("q1", "m1", "lead")) == Decision("DENIED", "SUBJECT_MISMATCH", "q1")
    assert desk.logged == [
        desk.entry("commit", "DENIED", request="q1", reason="SUBJECT_MISMATCH", **ASKED | {"subject": "lead"})
    ]
    committed = Decision("COMMITTED", request="q1", receipt=RECEIPT)
    assert desk(Commit("q1", "m1")) == committed
    assert desk.logged == [desk.entry("commit", "COMMITTED", request="q1", id="m1", **ASKED)]
    assert desk.record() == replace(BLANK, state="committed", id="m1")
    assert (desk(Commit("q1", "m1")), desk.logged) == (committed, [])
    assert desk(Commit("q1", "m2")) == replace(committed, status="REPLAY")
    assert desk.logged == [desk.entry("commit", "REPLAY", request="q1", id="m1", **ASKED)]
    desk(Begin(replace(REQUEST, id="q2", payload=OTHER, digest=digest(OTHER))))
    assert desk(Commit("q2", "m2")) == Decision("CONFLICT", request="q2", fields=["amount"])
    assert desk.logged == [desk.entry("commit", "CONFLICT", request="q2", **ASKED | {"digest": digest(OTHER)})]
    desk.now = 200
    assert desk.backend.prune(1) == 1
    desk(Begin(replace(REQUEST, id="q3", payload=OTHER, digest=digest(OTHER))))
    assert desk(Commit("q3", "m2")) == Decision("CONFLICT", request="q3")


def test_an_outside_call_holds_its_key_against_the_queue_until_it_is_known_not_applied(desk):
    desk(start())
    desk(Begin(REQUEST))
    assert desk(Commit("q1", "m1")) == Decision("CONFLICT", request="q1")
    assert desk(Lookup(AGENT, "k")) == Decision("IN_DOUBT")
    desk(finish("NOT_APPLIED"))
    assert desk(Lookup(AGENT, "k")) == Decision("ABSENT")
    assert desk(Commit("q1", "m1")).status == "COMMITTED"


def test_a_lookup_is_checked_against_the_stored_resource(desk):
    reading = {"subject": "agent", "grant": "child", "action": "read"}
    assert desk(Lookup(AGENT, "k", "emails")) == desk(Lookup(AGENT, "event")) == Decision("ABSENT")
    assert desk(Lookup(AGENT, "k")) == Decision("DENIED", "SCOPE_MISMATCH")
    assert desk.logged == [desk.entry("lookup", "DENIED", reason="SCOPE_MISMATCH", resource="k", **reading)]
    desk(start())
    desk(finish("COMMITTED", result="7"))
    desk(RevokeJob("A"))
    assert desk(Lookup(AGENT, "k", "letters")) == Decision("FOUND", receipt=replace(RECEIPT, id=None, result=7))
    assert desk.logged == [desk.entry("lookup", "FOUND", resource="emails", digest=DIGEST, **reading)]


def test_a_star_does_not_allow_reading(desk):
    desk(Issue(replace(ROOT, id="writer", actions=("*",))))
    assert desk(Lookup(Caller("A", "lead", "writer"), "event")) == Decision("DENIED", "SCOPE_MISMATCH")
    assert desk(Issue(replace(CHILD, id="reader", parent="writer"))) == "SCOPE_MISMATCH"


def test_a_message_is_delivered_again_until_its_latest_claim_is_acknowledged(desk):
    emails = queue_space("emails")
    desk(Begin(REQUEST))
    desk(Commit("q1", "m1"))
    assert desk(Claim("letters", 30)) is None
    assert desk(Claim("emails", 30)) == Delivery("m1", "emails", "A", "k", {"amount": 40}, 1)
    assert desk.logged == [desk.entry("claim", "CLAIMED", id="m1", attempt=1)]
    assert desk.is_due_at(130, emails)
    assert desk(Claim("emails", 30), at=130).number == 2
    assert desk(Acknowledge("emails", "m1", 1)) is False
    assert desk.logged == [desk.entry("acknowledge", "STALE", id="m1", attempt=1)]
    assert desk(Acknowledge("emails", "m1", 2)) is True
    assert desk.logged == [desk.entry("acknowledge", "ACKNOWLEDGED", id="m1", attempt=2)]
    stored = emails.decode(desk.backend.store.read(emails.name, "m1")[1])
    assert stored == Message(id="m1", queue="emails", job="A", key="k", digest=DIGEST, deliveries=2)
    assert desk.is_never_due(emails)
    with pytest.raises(LookupError, match=r"^queue 'emails' has no message 'm2'$"):
        desk(Acknowledge("emails", "m2", 1))


def test_a_first_grant_does_not_undo_the_revocation_of_its_job(desk):
    desk(RevokeJob("B"))
    desk(Issue(replace(ROOT, id="late", job="B")))
    assert desk(Begin(replace(REQUEST, job="B", subject="lead", grant="late"))) == Decision("DENIED", "REVOKED")


@pytest.mark.parametrize("is_acknowledged", [False, True])
def test_a_message_that_a_rival_took_after_it_was_listed_is_not_delivered(desk, monkeypatch, is_acknowledged):
    desk(Begin(REQUEST))
    desk(Commit("q1", "m1"))
    listings = [desk.backend.store.due(queue_space("emails").name, desk.now, 1), []]
    desk(Claim("emails", 30))
    if is_acknowledged:
        desk(Acknowledge("emails", "m1", 1))
    monkeypatch.setattr(desk.backend.store, "due", lambda *_: listings.pop(0))
    assert (desk(Claim("emails", 30)), desk.logged) == (None, [])
