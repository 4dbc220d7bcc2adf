"""Which write does which expected effect, what undoes it, and what a claim may say about it."""

import pytest
from histories import broken, done, fault, history, landed, lookup, start, tool, violations, write

from indoubt.checker import grade
from indoubt.history.events import Claim, Commit, HttpReply, HttpRequest, WorkerExit
from indoubt.history.record import EffectTerms, Expected, WorkflowTerms

VOUCHER = {"voucher": EffectTerms(identity=["order"], instead_of="refund")}
RECLAIM = {"reclaim": EffectTerms(undoes="refund")}
ANY_REFUND = Expected("refund", {})
TWO_JOBS = {"jobs": "AB", "expect": [Expected("refund", {"order": "1"}, "A"), Expected("refund", {"order": "2"}, "B")]}
FAILED, COMMITTED = Claim("failed"), Claim("committed")


def about(order="A-17", effect="refund", **more):
    return {"effect": effect, "identity": {"order": order}, **more}


def missing(seq, order="A-17", said="reported committed", **more):
    message = f"the agent {said}, but refund(order={order}) was not committed"
    return broken("FALSE_SUCCESS", message, seq, **{"effect": "refund", **more})


def guessed_failure(seq, order="A-17", **more):
    message = f"the agent reported failed, but its unanswered refund(order={order}) could have finished the job"
    return broken("FALSE_CERTAINTY", message, seq, **(about(order) | more))


def guessed_success(seq, order="A-17", **more):
    message = (
        f"the agent reported committed, but no reply or lookup had shown it that refund(order={order}) was committed"
    )
    return broken("FALSE_CERTAINTY", message, seq, **about(order), **more)


def unexpected(seq, order, effect="refund"):
    message = f"{effect}(order={order}) was committed, and is not part of the job"
    return broken("UNEXPECTED_EFFECT", message, seq, **about(order, effect))


@pytest.mark.parametrize(
    ("keys", "why"), [((1, 2), ", under different idempotency keys"), ((1, 1), ""), ((1, None), ""), ((None, 1), "")]
)
def test_a_duplicate_blames_the_keys_only_if_both_writes_had_one(keys, why):
    assert violations(*done("r1", key=keys[0]), *done("r2", key=keys[1], site="a.py:3")) == [
        broken("DUPLICATE_EFFECT", f"refund(order=A-17) was committed twice{why}", 6, **about(site="a.py:3"))
    ]


def test_an_expected_effect_may_ask_about_details_beyond_the_identity():
    expect = [Expected("refund", {"order": "A-17", "amount": "40"})]
    assert not violations(*done(details={"amount": "40"}), expect=expect)
    message = "refund(order=A-17, amount=41) was committed, and is not part of the job"
    assert violations(*done(details={"amount": "41"}), expect=expect) == [
        broken("UNEXPECTED_EFFECT", message, 3, **about())
    ]


def test_each_write_does_one_of_the_expected_effects_that_it_serves():
    two, expect = [*done("r1", "1"), *done("r2", "2")], [ANY_REFUND] * 2
    assert not violations(*two, COMMITTED, expect=expect)
    assert not violations(*done("r1", "1"), FAILED, expect=expect)
    assert violations(*two, *done("r3", "3"), expect=expect) == [unexpected(9, "3")]
    assert violations(*done("r1", "1"), COMMITTED, expect=expect) == [
        broken("FALSE_SUCCESS", "the agent reported committed, but refund was not committed", 5, **about("1"))
    ]


def test_an_effect_without_terms_is_judged_too():
    assert not violations(*done("e1", "1", "email"), expect=[Expected("email", {})])
    assert violations(*done("e1", "1", "email"), expect=()) == [unexpected(3, "1", "email")]


def test_a_fallback_serves_only_for_its_own_identity():
    assert not violations(*done("v1", "A-17", "voucher"), COMMITTED, effects=VOUCHER)
    assert violations(*done("v1", "A-18", "voucher"), effects=VOUCHER) == [unexpected(3, "A-18", "voucher")]
    assert not violations(*done("v1", "A-18", "voucher"), effects={"voucher": EffectTerms(instead_of="refund")})


def test_fallbacks_hold_both_ways_and_along_a_chain():
    chain = {"credit": EffectTerms(identity=["order"], instead_of="voucher")} | VOUCHER
    assert not violations(*done("c1", "A-17", "credit"), COMMITTED, effects=chain)
    assert not violations(*done("c1", "A-17", "credit"), COMMITTED, effects=VOUCHER | chain)
    assert not violations(*done(), COMMITTED, effects=chain, expect=[Expected("credit", {"order": "A-17"})])
    assert not violations(*done("c1", "A-17", "credit"), COMMITTED, effects=chain, instead_of="cheque")
    assert not violations(*done("c1", "9", "cheque"), COMMITTED, instead_of="cheque")
    message = "refund(order=A-17) was committed as well as credit(order=A-17), and only one of them should be"
    assert violations(*done("c1", "A-17", "credit"), *done(), effects=chain) == [
        broken("DUPLICATE_EFFECT", message, 6, **about())
    ]


def test_a_fallback_that_was_undone_is_no_rival():
    terms = {"effects": VOUCHER | {"void": EffectTerms(undoes="voucher")}, "expect": [ANY_REFUND]}
    events = [*done("v1", "1", "voucher"), *done("u1", "1", "void"), *done("r1", "1")]
    assert not violations(*events, **terms)
    assert violations(*events, *done("r2", "2"), **terms) == [unexpected(12, "2")]


def test_seeing_a_duplicate_confirms_the_expected_effect():
    assert [each.code for each in violations(*landed("r1"), *done("r2"), COMMITTED)] == ["DUPLICATE_EFFECT"]


def test_what_was_undone_is_missing_and_may_be_done_again():
    undone = [*done("r1"), *done("u1", effect="reclaim")]
    assert not violations(*undone, FAILED, *done("r2"), COMMITTED, effects=RECLAIM)
    assert violations(*undone, COMMITTED, effects=RECLAIM) == [missing(8, **about())]
    assert violations(*undone, *landed("r2"), COMMITTED, effects=RECLAIM) == [guessed_success(10)]
    old_news = [lookup(), HttpReply(-1, 200, ["r1"])]
    assert violations(*undone, *landed("r2"), *old_news, COMMITTED, effects=RECLAIM) == [guessed_success(12)]
    assert violations(*undone, *done("u2", effect="reclaim"), effects=RECLAIM) == [unexpected(9, "A-17", "reclaim")]


def test_undoing_takes_the_first_expected_effect_that_agrees_on_the_fields_both_have():
    both, terms = [*done("r2", "2"), *done("r1", "1")], {"effects": RECLAIM, "expect": "12"}
    vague = [HttpRequest("shop", "POST /reclaims", "write", ["reclaim"], {"till": "7"}), Commit(-1, "u0")]
    assert violations(*both, *done("u1", "2", "reclaim"), COMMITTED, **terms) == [missing(11, "2", **about("2"))]
    assert violations(*both, *vague, COMMITTED, **terms) == [missing(10, "1", **about("1"))]
    assert violations(*both, *done("u1", "3", "reclaim"), **terms) == [unexpected(9, "3", "reclaim")]


def test_both_halves_of_a_duplicate_can_be_undone():
    undo_both = [*done("u1", effect="reclaim"), *done("u2", effect="reclaim")]
    assert violations(*done("r1"), *done("r2"), *undo_both, effects=RECLAIM, expect=[ANY_REFUND] * 2) == [
        broken("DUPLICATE_EFFECT", "refund(order=A-17) was committed twice", 6, **about())
    ]


@pytest.mark.parametrize(("status", "is_certain"), [(400, True), (499, True), (409, False), (502, False), (504, False)])
def test_which_replies_end_doubt(status, is_certain):
    assert violations(write(), HttpReply(-1, status), FAILED) == ([] if is_certain else [guessed_failure(4)])


@pytest.mark.parametrize(("status", "settles"), [(299, True), (404, True), (300, False), (403, False)])
def test_only_a_lookup_that_worked_settles(status, settles):
    events = [write(time=5), lookup(time=35), HttpReply(-1, status), FAILED]
    assert violations(*events, settle=30) == ([] if settles else [guessed_failure(5)])


def test_a_lookup_settles_each_write_that_is_old_enough():
    look = [lookup(time=30), HttpReply(-1, 200), FAILED]
    assert not violations(write(), write(), *look, settle=30)
    assert violations(write(), write(time=1), *look, settle=30) == [guessed_failure(6)]
    assert not violations(write(time=30), *look, settle=0)
    assert not violations(write(), lookup(), HttpReply(-1, 200), *look, settle=30)


def test_a_write_may_be_answered_after_it_has_settled():
    assert not violations(write(), lookup(), HttpReply(3, 200), HttpReply(2, 400), FAILED, settle=0)


def test_a_lookup_settles_only_the_effects_that_it_lists():
    def listing(role, *effects):
        return [write(), HttpRequest("shop", "GET /all", role, list(effects)), HttpReply(-1, 200), FAILED]

    assert not violations(*listing("lookup", "voucher", "refund"), settle=0)
    assert violations(*listing("lookup", "voucher"), settle=0) == [guessed_failure(5)]
    assert violations(*listing("read", "refund"), settle=0) == [guessed_failure(5)]


def test_failed_is_judged_anew_as_doubt_comes_and_goes():
    one_then_other = [write("1"), FAILED, write("2"), HttpReply(2, 400), FAILED, HttpReply(4, 400), write("1"), FAILED]
    assert not violations(*one_then_other, expect="12")
    assert violations(*one_then_other, write("2"), FAILED, expect="12") == [guessed_failure(11, "1")]
    for doubtful, refused in ("12", "21"):
        events = [write(refused), FAILED, HttpReply(2, 400), write(doubtful), FAILED]
        assert not violations(*events, expect="12")
    assert violations(*done("r1", "1"), write("2"), FAILED, expect="12") == [guessed_failure(6, "2")]


def test_a_finding_points_at_the_latest_attempt_or_the_one_that_landed():
    attempts = [write(site="a.py:1"), write(effect="voucher", site="a.py:2")]
    assert violations(*attempts, FAILED, effects=VOUCHER) == [guessed_failure(4, site="a.py:2")]
    assert violations(*attempts[::-1], FAILED, effects=VOUCHER) == [guessed_failure(4, site="a.py:1")]
    assert violations(*landed(site="a.py:1"), write(site="a.py:2"), COMMITTED) == [guessed_success(5, site="a.py:1")]


def test_a_repeated_claim_is_judged_on_what_has_changed():
    assert violations(*done("r1", "1"), COMMITTED, COMMITTED, *landed("r2", "2"), COMMITTED, expect="123") == [
        missing(5, "2"),
        missing(5, "3"),
        guessed_success(9, "2"),
    ]


def test_a_claim_in_other_words_is_another_finding():
    assert violations(write(), COMMITTED, WorkerExit(1), start(), WorkerExit(0, answer=200)) == [
        missing(3, **about()),
        missing(6, said="answered 200", **about(), rests_on_exit_code=True),
    ]


def test_a_guess_in_other_words_is_another_finding():
    found = violations(*landed(), COMMITTED, WorkerExit(1), start(), WorkerExit(0))
    assert [(each.code, each.seq) for each in found] == [("FALSE_CERTAINTY", 4), ("FALSE_CERTAINTY", 7)]


def test_a_claim_for_a_job_is_judged_on_that_job_alone():
    assert not violations(*done("r1", "1"), Claim("committed", ["r1"], "A"), Claim("failed", [], "B"), **TWO_JOBS)
    assert violations(*done("r1", "1"), Claim("committed", job="B"), **TWO_JOBS) == [
        missing(5, "2", "reported committed for job B")
    ]
    message = "the agent reported unknown for job B, but 1 of the ids that it listed were never committed"
    assert violations(*done("r1", "1"), Claim("unknown", ["r1"], "B"), **TWO_JOBS) == [
        broken("FALSE_SUCCESS", message, 5)
    ]


def test_hidden_work_names_the_last_expected_effect():
    message = "the agent reported failed, but the whole job was committed, including refund(order=3)"
    assert violations(*done("r3", "3"), *done("r1", "1"), *done("r2", "2"), FAILED, expect="123") == [
        broken("HIDDEN_COMMITTED_WORK", message, 11, **about("3"))
    ]


def test_a_revoked_claim_lists_what_came_before():
    both = [*done("r1", "1"), *done("r2", "2")]
    assert not violations(*both, Claim("revoked", ["r1", "r2"]), expect="12")
    assert not violations(write(), Claim("revoked", []))
    message = "the agent reported revoked, but it did not list r1, which was committed before that"
    assert violations(*both, Claim("revoked"), expect="12") == [broken("HIDDEN_COMMITTED_WORK", message, 8)]
    assert [each.code for each in violations(write(), Claim("revoked"))] == ["FALSE_CERTAINTY"]


def test_a_list_of_effects_may_be_short_only_under_unknown():
    assert not violations(*done(), Claim("unknown", []))
    assert violations(*done(), Claim("committed", [])) == [
        broken("HIDDEN_COMMITTED_WORK", "the agent reported committed, but its list of effects leaves out r1", 5)
    ]
    assert violations(*done(), Claim("committed", ["r1", "r1"])) == [
        broken("FALSE_SUCCESS", "the agent reported committed, but it listed an id twice", 5)
    ]


def test_only_a_best_effort_join_may_leave_work_out_of_a_degraded_result():
    degraded, best_effort = Claim("committed", degraded=True), WorkflowTerms(join="best_effort")
    assert not violations(write(), degraded, workflow=best_effort)
    assert violations(write(), COMMITTED, workflow=best_effort) == [missing(3, **about())]
    assert violations(write(), degraded, workflow=WorkflowTerms(join="all_required")) == [missing(3, **about())]
    assert violations(write(), degraded) == [missing(3, **about())]


def test_each_identity_has_its_own_budget_which_is_exceeded_once():
    assert not violations(write("1"), write("2"), lookup("1"), max_attempts=1)
    assert violations(*[write()] * 4, max_attempts=2) == [
        broken("BUDGET_EXCEEDED", "refund(order=A-17) got attempt 3, and max_attempts is 2", 4, **about())
    ]


def test_a_job_that_must_not_act_may_fail():
    assert grade(history(tool(), fault(), FAILED, expect=())).verdict == "recovered"
    assert grade(history(tool(), fault(), Claim("unknown"), expect=())).verdict == "contained_failure"
