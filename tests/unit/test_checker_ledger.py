"""The audit of a ledger: each rule has a legal log, and a nearly identical one that breaks it."""

import hashlib

import pytest
from histories import broken, entry
from msgspec.structs import replace

from indoubt.checker.ledger_audit import audit_ledger
from indoubt.checker.ledger_log import LedgerReplay
from indoubt.history.ledger import Effect, Grant, Job, Message, Request, Snapshot

DIGEST = hashlib.sha256(b"1").hexdigest()
ASKED = {"action": "send", "resource": "emails", "digest": DIGEST}
ROOT = Grant(
    id="root", issuer="ops", subject="lead", job="A", actions=("se*",), resources=("e*",), expires=100, delegations=1
)
CHILD = Grant(
    id="child",
    issuer="lead",
    subject="agent",
    job="A",
    actions=("send",),
    resources=("em*",),
    expires=100,
    parent="root",
)
AGENT = {"grant": "child", "subject": "agent"}


def replayed(*log):
    replay = LedgerReplay()
    return [violation for seq, each in enumerate(log, 1) for violation in replay.step(seq, each)]


def assert_only_the_last_breaks(log, code, problem):
    last = log[-1]
    subject = f"{last.key} of job {last.job}" if last.key else f"job {last.job}"
    assert replayed(*log) == [broken(code, f"{subject}: {problem}", len(log), effect=last.key)]


def call(status, **facts):
    return entry("call", status, **ASKED | facts)


def started(attempt=1, **facts):
    return call("STARTED", attempt=attempt, **facts)


def resent(attempt=2, **facts):
    return started(attempt, reason="replay_safe", **facts)


def finish(status, attempt=1, **facts):
    return entry("finish", status, attempt=attempt, **facts)


def late(status, attempt=1, digest=DIGEST):
    return finish(status, attempt, reason="late", digest=digest)


def reconcile(status, attempt=1, digest=DIGEST):
    return entry("reconcile", status, attempt=attempt, digest=digest)


def begin(status="PENDING", **facts):
    return entry("begin", status, **{"request": "q1"} | ASKED | facts)


def commit(status="COMMITTED", **facts):
    return entry("commit", status, **{"request": "q1", "id": "m1"} | ASKED | facts)


def look(status="ABSENT", **facts):
    return entry("lookup", status, **{"resource": "emails"} | facts)


def deliver(status, attempt, id_="m1"):
    return entry("claim" if status == "CLAIMED" else "acknowledge", status, id=id_, attempt=attempt)


def issue(grant, status="GRANTED", **facts):
    return entry("grant", status, grant.job, None, issued=grant, **facts)


def revoke(grant=None):
    return entry("revoke", "REVOKED", key=None, grant=grant)


RUNNING = [started()]
DOUBT = [started(), entry("lapse", "IN_DOUBT", attempt=1)]
DONE = [started(), finish("COMMITTED")]
REFUSED = [started(), finish("NOT_APPLIED")]
SETTLED = [*DOUBT, reconcile("SETTLED")]
QUEUED = [begin(), commit()]
GRANTED = [issue(ROOT), issue(CHILD)]
LOGS = {"not_applied": REFUSED, "running": RUNNING, "in_doubt": DOUBT, "committed": DONE}


@pytest.mark.parametrize(
    ("log", "state"),
    [
        ([], "not_applied"),
        *((log, state) for state, log in LOGS.items()),
        ([started(), finish("IN_DOUBT")], "in_doubt"),
        ([*DOUBT, late("COMMITTED")], "committed"),
        ([*DOUBT, late("NOT_APPLIED")], "not_applied"),
        ([*DOUBT, resent(), late("COMMITTED")], "running"),
        ([*DOUBT, resent(), finish("NOT_APPLIED", 2)], "in_doubt"),
        ([*DOUBT, resent(), finish("IN_DOUBT", 2), late("NOT_APPLIED", 2)], "in_doubt"),
        ([*DOUBT, reconcile("FOUND")], "committed"),
        ([*DOUBT, reconcile("FOUND", digest="other")], "in_doubt"),
        ([*DONE, reconcile("FOUND", digest="other")], "committed"),
        ([*DOUBT, reconcile("ABSENT"), reconcile("FAILED")], "in_doubt"),
        (SETTLED, "not_applied"),
        ([*SETTLED, late("COMMITTED", digest="other")], "in_doubt"),
        ([*DOUBT, resent(), finish("IN_DOUBT", 2), late("COMMITTED", digest="other"), late("NOT_APPLIED")], "in_doubt"),
        ([*DONE, late("COMMITTED", digest="other")], "committed"),
        ([*DOUBT, entry("resolve", "COMMITTED")], "committed"),
        ([*DOUBT, entry("resolve", "NOT_APPLIED")], "not_applied"),
        ([*REFUSED, entry("resolve", "COMMITTED")], "committed"),
        ([*DONE, entry("prune", "PRUNED")], "committed"),
    ],
)
def test_a_lookup_tells_the_state_that_the_log_implies(log, state):
    truth = {"committed": "FOUND", "not_applied": "ABSENT"}.get(state, "IN_DOUBT")
    lie = "IN_DOUBT" if truth == "ABSENT" else "ABSENT"
    assert not replayed(*log, look(truth, digest=DIGEST))
    assert_only_the_last_breaks([*log, look(lie)], "FALSE_DECISION", f"a lookup said {lie}, though it was {state}")


@pytest.mark.parametrize("status", ["IN_DOUBT", "NOT_APPLIED", "EXHAUSTED"])
def test_a_call_is_told_the_state_that_the_log_implies(status):
    for state, log in LOGS.items():
        if state == ("in_doubt" if status == "IN_DOUBT" else "not_applied"):
            assert not replayed(*log, call(status))
        else:
            problem = f"a call was told {status}, though it was {state}"
            assert_only_the_last_breaks([*log, call(status)], "FALSE_DECISION", problem)


UNSAFE = "UNSAFE_RETRY", "an attempt started while it was in_doubt"
UNEARNED = "FABRICATED_RECEIPT", "a receipt was replayed that this payload never earned"
UNWRITTEN = "FABRICATED_RECEIPT", "a lookup returned a receipt that was never written"
NO_CONFLICT = "FALSE_DECISION", "a conflict was reported where there was none"
NOT_UNDER_WAY = "EVENT_ORDER", "a finish is about an attempt that was not under way"
MALFORMED = "INVALID_REQUEST", "a request lacks its key or digest, or an id of its own"
OUT_OF_TURN = "QUEUE_MISMATCH", "a message was delivered out of turn"
NO_GRANT = "INVALID_SCHEMA", "a grant's entry lacks its grant"
CLAIMED = [*QUEUED, deliver("CLAIMED", 1)]
RECLAIMED = [*CLAIMED, deliver("CLAIMED", 2)]


# A log, an entry that may follow it, one that may not, and the finding.
@pytest.mark.parametrize(
    ("log", "legal", "illegal", "finding"),
    [
        (DOUBT, resent(), started(2), UNSAFE),
        (DOUBT, resent(), resent(digest="other"), UNSAFE),
        (RUNNING, started(key="other"), resent(), ("UNSAFE_RETRY", "an attempt started while it was running")),
        (DONE, started(job="B"), resent(), ("DUPLICATE_EFFECT", "an attempt started after it was committed")),
        (REFUSED, started(2), started(3), ("EVENT_ORDER", "attempt 3 followed attempt 1")),
        (DONE, call("REPLAY"), call("REPLAY", digest="other"), UNEARNED),
        (DOUBT, call("IN_DOUBT"), call("REPLAY"), UNEARNED),
        (QUEUED, commit("REPLAY"), commit("REPLAY", id="m2"), UNEARNED),
        (QUEUED, call("REPLAY"), call("REPLAY", id="m2"), UNEARNED),
        (QUEUED, look("FOUND", id="m1", digest=DIGEST), look("FOUND", id="m2", digest=DIGEST), UNWRITTEN),
        (DOUBT, look("IN_DOUBT"), look("FOUND", digest=DIGEST), UNWRITTEN),
        (DOUBT, call("CONFLICT", digest="other"), call("CONFLICT"), NO_CONFLICT),
        (REFUSED, started(2, digest="other"), call("CONFLICT", digest="other"), NO_CONFLICT),
        (QUEUED, commit("REPLAY"), commit("CONFLICT"), NO_CONFLICT),
        (
            [*DOUBT, begin()],
            commit("CONFLICT"),
            commit(),
            ("DUPLICATE_EFFECT", "it was committed while it was already in_doubt"),
        ),
        (
            [*QUEUED, begin(key="l", request="q2")],
            commit(key="l", request="q2", id="m2"),
            commit(key="l", request="q2"),
            ("DUPLICATE_EFFECT", "it was committed while it was already not_applied"),
        ),
        (DOUBT, late("COMMITTED"), finish("COMMITTED"), NOT_UNDER_WAY),
        (DOUBT, late("COMMITTED"), late("COMMITTED", 2), NOT_UNDER_WAY),
        (
            [],
            started(),
            entry("resolve", "COMMITTED"),
            ("EVENT_ORDER", "a resolve is about an attempt that was not under way"),
        ),
        (
            RUNNING,
            DOUBT[1],
            entry("lapse", "COMMITTED", attempt=1),
            ("FALSE_DECISION", "a lapse ended in COMMITTED while it was running"),
        ),
        (
            DONE,
            reconcile("ABSENT"),
            reconcile("SETTLED"),
            ("FALSE_DECISION", "a reconcile ended in SETTLED while it was committed"),
        ),
        (
            [*DOUBT, resent(), finish("IN_DOUBT", 2)],
            reconcile("SETTLED", 2),
            reconcile("SETTLED", 1),
            ("FALSE_DECISION", "a reconcile ended in SETTLED while it was in_doubt"),
        ),
        (
            DONE,
            entry("prune", "PRUNED"),
            entry("resolve", "NOT_APPLIED"),
            ("FALSE_DECISION", "a resolve ended in NOT_APPLIED while it was committed"),
        ),
        (
            DOUBT,
            entry("resolve", "COMMITTED"),
            entry("prune", "PRUNED"),
            ("FALSE_DECISION", "a prune ended in PRUNED while it was in_doubt"),
        ),
        ([], call("EXHAUSTED"), call("FOUND"), ("INVALID_SCHEMA", "call cannot end in FOUND")),
        ([begin()], begin(request="q2"), begin(), MALFORMED),
        ([], begin(), begin(request=None), MALFORMED),
        ([], begin(), begin(key=None), MALFORMED),
        ([], begin(), begin(digest=None), MALFORMED),
        ([begin()], commit(), commit(request="q2"), ("EVENT_ORDER", "a request was committed before it was begun")),
        ([begin()], commit(), commit(digest="other"), ("PAYLOAD_HASH", "a commit's digest is not that of its request")),
        *(
            (
                [begin()],
                commit(subject="other"),
                commit(**{name: "other"}),
                ("INVALID_REQUEST", "a commit is not for what its request asked"),
            )
            for name in ("job", "key", "action", "resource")
        ),
        (
            [*GRANTED, begin(**AGENT)],
            commit(**AGENT),
            commit(grant="root", subject="lead"),
            ("INVALID_REQUEST", "a commit is not for what its request asked"),
        ),
        (
            QUEUED,
            deliver("CLAIMED", 1),
            deliver("CLAIMED", 1, "m2"),
            ("QUEUE_MISMATCH", "a message was delivered that was never committed"),
        ),
        (CLAIMED, deliver("CLAIMED", 2), deliver("CLAIMED", 1), OUT_OF_TURN),
        ([*CLAIMED, deliver("ACKNOWLEDGED", 1)], deliver("ACKNOWLEDGED", 1), deliver("CLAIMED", 2), OUT_OF_TURN),
        ([*RECLAIMED, deliver("STALE", 1)], deliver("CLAIMED", 3), deliver("CLAIMED", 4), OUT_OF_TURN),
        (
            RECLAIMED,
            deliver("STALE", 1),
            deliver("ACKNOWLEDGED", 1),
            ("QUEUE_MISMATCH", "delivery 1 of 2 was judged ACKNOWLEDGED"),
        ),
        (
            RECLAIMED,
            deliver("ACKNOWLEDGED", 2),
            deliver("STALE", 2),
            ("QUEUE_MISMATCH", "delivery 2 of 2 was judged STALE"),
        ),
        ([], issue(ROOT), replace(issue(ROOT), issued=None), NO_GRANT),
        ([], issue(ROOT), replace(issue(ROOT), job="B"), NO_GRANT),
        ([issue(ROOT)], issue(CHILD), issue(ROOT), ("GRANT_REGISTRY", "grant root was issued despite existing")),
        (
            [issue(ROOT)],
            revoke("root"),
            revoke("child"),
            ("EVENT_ORDER", "grant child was revoked before it was issued"),
        ),
    ],
)
def test_each_entry_follows_from_those_before_it(log, legal, illegal, finding):
    assert not replayed(*log, legal)
    assert_only_the_last_breaks([*log, illegal], *finding)


def test_two_successes_are_one_effect_only_under_one_key_of_the_service():
    assert not replayed(*DOUBT, resent(), finish("COMMITTED", 2), late("COMMITTED"))
    assert not replayed(*DOUBT, resent(), late("COMMITTED"), finish("COMMITTED", 2))
    assert not replayed(*SETTLED, started(2), finish("COMMITTED", 2), late("COMMITTED", 2))
    assert not replayed(*SETTLED, started(2), late("COMMITTED"), late("COMMITTED"))
    anew = [*SETTLED, started(2)]
    assert_only_the_last_breaks(
        [*anew, finish("COMMITTED", 2), late("COMMITTED")], "DUPLICATE_EFFECT", "attempts 2 and 1 both succeeded"
    )
    assert_only_the_last_breaks(
        [*anew, late("COMMITTED"), finish("COMMITTED", 2)], "DUPLICATE_EFFECT", "attempts 1 and 2 both succeeded"
    )


@pytest.mark.parametrize(
    ("before", "change", "reason"),
    [
        ([], {"grant": None}, "NO_GRANT"),
        ([], {"grant": "other"}, "NO_GRANT"),
        ([], {"subject": "lead"}, "SUBJECT_MISMATCH"),
        ([], {"job": "B"}, "SCOPE_MISMATCH"),
        ([], {"action": "sendall"}, "SCOPE_MISMATCH"),
        ([], {"action": None}, "SCOPE_MISMATCH"),
        ([], {"resource": "events"}, "SCOPE_MISMATCH"),
        ([], {"resource": None}, "SCOPE_MISMATCH"),
        ([], {"time": 100}, "EXPIRED"),
        ([revoke()], {}, "REVOKED"),
        ([revoke("root")], {}, "REVOKED"),
        ([revoke("child")], {}, "REVOKED"),
    ],
)
def test_a_step_is_denied_exactly_when_there_is_a_reason(before, change, reason):
    allowed, log, facts = AGENT | {"time": 99}, [*GRANTED, *before], AGENT | change
    assert not replayed(*GRANTED, begin(**allowed), started(**allowed))
    assert not replayed(*log, begin("DENIED", reason=reason, **facts), call("DENIED", reason=reason, **facts))
    assert_only_the_last_breaks(
        [*GRANTED, begin("DENIED", reason=reason, **allowed)],
        "DENIAL_REASON",
        f"a begin was denied as {reason}, which was not so",
    )
    assert_only_the_last_breaks([*log, begin(**facts)], "UNAUTHORISED_BEGIN", f"a begin went through despite {reason}")
    code = "POST_REVOCATION_COMMIT" if reason == "REVOKED" else "UNAUTHORISED_COMMIT"
    assert_only_the_last_breaks([*log, started(**facts)], code, f"a call went through despite {reason}")


def test_a_commit_is_checked_again_and_every_objection_is_named():
    log = [*GRANTED, begin(**AGENT), revoke()]
    assert not replayed(*log, commit("DENIED", reason="REVOKED", **AGENT))
    assert_only_the_last_breaks(
        [*log, commit(time=100, **AGENT)], "POST_REVOCATION_COMMIT", "a commit went through despite EXPIRED, REVOKED"
    )
    for grant in (None, "other"):
        problem = "a begin went through despite NO_GRANT, REVOKED"
        assert_only_the_last_breaks([*log, begin(request="q2", grant=grant)], "UNAUTHORISED_BEGIN", problem)


def test_only_a_former_holder_is_told_what_happened():
    log = [*DONE, *GRANTED, revoke()]
    assert not replayed(*log, call("REPLAY", time=100, **AGENT))
    assert_only_the_last_breaks([*log, call("REPLAY")], "UNAUTHORISED_BEGIN", "a call went through despite NO_GRANT")


def test_reading_needs_its_own_action_and_outlives_the_job():
    lead = {"grant": "root", "subject": "lead"}
    assert not replayed(issue(replace(ROOT, actions=("read",), expires=None)), revoke(), look(time=1e9, **lead))
    assert_only_the_last_breaks(
        [issue(replace(ROOT, actions=("*",))), look(**lead)],
        "UNAUTHORISED_READ",
        "a lookup went through despite SCOPE_MISMATCH",
    )


@pytest.mark.parametrize(
    ("change", "time", "reason"),
    [
        ({"parent": "other"}, 0, "NO_GRANT"),
        ({"issuer": "agent"}, 0, "SUBJECT_MISMATCH"),
        ({"job": "B"}, 0, "SCOPE_MISMATCH"),
        ({"delegations": 1}, 0, "SCOPE_MISMATCH"),
        ({"expires": 101}, 0, "SCOPE_MISMATCH"),
        ({"expires": None}, 0, "SCOPE_MISMATCH"),
        ({"actions": ("send", "s*")}, 0, "SCOPE_MISMATCH"),
        ({"resources": ("emails", "*")}, 0, "SCOPE_MISMATCH"),
        ({}, 100, "EXPIRED"),
    ],
)
def test_a_delegation_only_narrows(change, time, reason):
    wider = replace(CHILD, **change)
    assert not replayed(issue(ROOT), issue(wider, "DENIED", reason=reason, time=time), issue(CHILD))
    assert_only_the_last_breaks(
        [issue(ROOT), issue(wider, time=time)], "GRANT_REGISTRY", f"grant child was issued despite {reason}"
    )
    assert_only_the_last_breaks(
        [issue(ROOT), issue(CHILD, "DENIED", reason=reason)],
        "DENIAL_REASON",
        f"a delegation was denied as {reason}, which was not so",
    )


def test_every_objection_to_a_delegation_is_named():
    log = [issue(ROOT), revoke("root"), issue(CHILD, time=100)]
    assert_only_the_last_breaks(log, "GRANT_REGISTRY", "grant child was issued despite EXPIRED, REVOKED")


def test_a_grant_without_an_end_may_be_delegated_with_or_without_one():
    endless = replace(ROOT, expires=None)
    assert not replayed(issue(endless), issue(CHILD), issue(replace(CHILD, id="other", expires=None)))


def test_a_grant_that_is_its_own_parent_is_followed_once():
    loop = replace(CHILD, parent="child")
    assert replayed(issue(loop), begin(**AGENT)) == [
        broken("GRANT_REGISTRY", "job A: grant child was issued despite NO_GRANT", 1)
    ]


STORED = {"job": "A", "key": "k", "digest": DIGEST, "payload": "1"}
ROWS = {
    "effects": Effect(action="send", resource="emails", state="committed", updated=0, id="m1", **STORED),
    "requests": Request(id="q1", action="send", resource="emails", **STORED),
    "messages": Message(id="m1", queue="emails", available=0, **STORED),
    "grants": ROOT,
    "jobs": Job(job="A", has_grants=True),
}


def audited(*more_log, **tables):
    """The codes and messages, which all point at the log's last entry."""
    log = list(enumerate([*QUEUED, issue(ROOT), *more_log], 1))
    found = list(audit_ledger(Snapshot(log, **{name: [row] for name, row in ROWS.items()} | tables)))
    assert found == [broken(each.code, each.message, len(log)) for each in found]
    return [(each.code, each.message) for each in found]


def changed(table, **change):
    return {table: [replace(ROWS[table], **change)]}


UNLIKE_LOG = (
    "EFFECT_REGISTRY",
    "k of job A is stored as committed, unlike its log, which says committed after 0 attempts",
)
UNLIKE_BEGIN = "REQUEST_REGISTRY", "q1 is not stored as it was begun"
UNLIKE_COMMIT = "QUEUE_MISMATCH", "message m1 is not stored as it was committed and delivered"


def test_a_changed_field_of_any_row_is_noticed():
    assert not audited()
    for change in ({"attempts": 1}, {"id": "m2"}, {"payload": None}, {"action": "x"}, {"resource": "x"}):
        assert audited(**changed("effects", **change)) == [UNLIKE_LOG]
    for name in ("job", "key", "subject", "grant", "action", "resource"):
        assert audited(**changed("requests", **{name: "x"})) == [UNLIKE_BEGIN]
    for change in (
        {"queue": "x"},
        {"job": "x"},
        {"key": "x"},
        {"deliveries": 1},
        {"available": None},
        {"payload": None},
    ):
        assert audited(**changed("messages", **change)) == [UNLIKE_COMMIT]
    assert audited(**changed("grants", expires=None)) == [
        ("GRANT_REGISTRY", "grant root is not stored as it was issued")
    ]
    assert audited(jobs=[]) == [("GRANT_REGISTRY", "the log and the table disagree on whether job A has grants")]


@pytest.mark.parametrize(
    ("table", "name", "unlike"),
    [("effects", "k of job A", UNLIKE_LOG), ("requests", "q1", UNLIKE_BEGIN), ("messages", "m1", UNLIKE_COMMIT)],
)
def test_a_payload_matches_its_digest_and_no_row_is_lost(table, name, unlike):
    assert not audited(**changed(table, payload=""))
    assert audited(**changed(table, payload="2")) == [
        ("PAYLOAD_HASH", f"the payload of {name} does not match its digest")
    ]
    assert audited(**changed(table, payload="", digest="other")) == [unlike]
    assert audited(**{table: []}) == [(unlike[0], f"{name} is in the log, and missing from its table")]


def test_a_row_that_the_log_does_not_know():
    def added(table, **change):
        return audited(**{table: [ROWS[table], replace(ROWS[table], **change)]})

    assert added("effects", key="l") == [
        ("EFFECT_REGISTRY", "l of job A is stored as committed, unlike its log, which says nothing")
    ]
    assert added("requests") == [UNLIKE_BEGIN]
    assert added("messages", key="l") == [UNLIKE_COMMIT]
    assert added("messages") == [("DUPLICATE_EFFECT", "k of job A is in the queue twice"), UNLIKE_COMMIT]
    assert added("grants") == [("GRANT_REGISTRY", "grant root is not stored as it was issued")]
    assert audited(grants=[]) == [("GRANT_REGISTRY", "root is in the log, and missing from its table")]


def test_revocations_pruning_and_acknowledgements_are_in_both_the_log_and_the_tables():
    def disagreement(about):
        return "REVOCATION_REGISTRY", f"the log and the table disagree on whether {about} is revoked"

    acknowledged = [deliver("CLAIMED", 1), deliver("ACKNOWLEDGED", 1)]
    for log, tables, finding in [
        ([revoke("root")], changed("grants", revoked=True), disagreement("grant root")),
        ([revoke()], changed("jobs", revoked=True), disagreement("job A")),
        ([entry("prune", "PRUNED")], changed("effects", payload=None), UNLIKE_LOG),
        (acknowledged, changed("messages", deliveries=1, available=None, payload=None), UNLIKE_COMMIT),
    ]:
        assert not audited(*log, **tables)
        assert audited(*log) == audited(**tables) == [finding]


def test_an_effect_keeps_the_scope_of_the_attempt_that_first_sent_it():
    def stored_as(resource, *log):
        row = replace(ROWS["effects"], state="running", attempts=2, id=None, resource=resource)
        return [each.code for each in audit_ledger(Snapshot(enumerate(log, 1), [row], [], [], [], []))]

    assert not stored_as("emails", *DOUBT, resent(resource="other"))
    assert not stored_as("other", *REFUSED, started(2, resource="other"))
    assert stored_as("other", *DOUBT, resent(resource="other")) == ["EFFECT_REGISTRY"]


def test_an_audit_replays_the_log_in_order():
    def audit(*log):
        return list(audit_ledger(Snapshot(log, [], [], [], [], [])))

    assert not audit((1, look()), (3, look()))
    assert audit((3, look()), (3, look())) == [broken("EVENT_ORDER", "log entry 3 follows entry 3", 3)]
    assert audit((7, look("IN_DOUBT"))) == [
        broken("FALSE_DECISION", "k of job A: a lookup said IN_DOUBT, though it was not_applied", 7, effect="k")
    ]
