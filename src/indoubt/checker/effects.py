"""Rules about what was committed, and the evidence that workers were given about it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from indoubt.checker.indexes import ByIdentity
from indoubt.checker.job import ExpectedEffect, ExpectedJob
from indoubt.history.events import Commit, Outbound, Reply, RowWrite, describe_identity
from indoubt.history.record import EffectTerms, Terms
from indoubt.history.report import Code, Violation

_Subject = tuple[str, frozenset[tuple[str, str]]]


class Effects:
    def __init__(self, terms: Terms) -> None:
        self.job = ExpectedJob(terms)
        self.committed = self.job.progress[None].committed
        self.requests: dict[int, Outbound] = {}
        self._terms = terms
        self._attempts: Counter[_Subject] = Counter()
        self._first_commit: dict[_Subject, Outbound] = {}
        self._expected_of_commit: dict[str, ExpectedEffect] = {}
        self._undone: set[int] = set()  # showing one of these writes proves nothing of a later one
        self._awaiting_settle: dict[int, Outbound] = {}
        self._to_settle: dict[str, ByIdentity] = defaultdict(ByIdentity)  # each write's time and seq
        self._to_undo: dict[str, ByIdentity] = defaultdict(
            ByIdentity
        )  # each expected effect's position, and its write's seq

    def request(self, request: Outbound) -> Iterator[Violation]:
        self.requests[request.seq] = request
        if request.role != "write":
            return
        for pool in self.job.pools_served_by(request):
            pool.last_attempt = request
            if not isinstance(request, RowWrite):
                pool.in_doubt[request.seq] = request
        terms = self._terms_of(request)
        if terms.settle is not None:
            self._awaiting_settle[request.seq] = request
            self._to_settle[request.effects[0]].add(request.identity, (request.time, request.seq))
        self._attempts[_subject(request)] += 1
        if terms.max_attempts is not None and self._attempts[_subject(request)] == terms.max_attempts + 1:
            message = f"got attempt {terms.max_attempts + 1}, and max_attempts is {terms.max_attempts}"
            yield _violation("BUDGET_EXCEEDED", request, request.seq, message)

    def commit(self, commit: Commit) -> Iterator[Violation]:
        write = self.requests[commit.request]
        if write.role != "write":
            return
        self._record(commit.id, write)
        if self._undo(write):
            return
        pools = self.job.pools_served_by(write)
        first = self._first_commit.setdefault(_subject(write), write)
        if first is not write:
            yield _violation("DUPLICATE_EFFECT", write, commit.seq, f"was committed twice{_why(first, write)}")
        if expected := next(filter(None, (pool.first_missing() for pool in pools)), None):
            self.job.mark(expected, write)
            self._expected_of_commit[commit.id] = expected
            # A worker can always ask its database, so only a claim that is untrue is held against it.
            expected.confirmed |= isinstance(write, RowWrite)
            if write.effects[0] in self.job.undoable:
                self._to_undo[write.effects[0]].add(write.identity, (expected.position, write.seq))
            return
        if pools:
            self._expected_of_commit[commit.id] = pools[0].expected_effects[0]
        if first is not write:
            return
        rival = next(filter(None, (pool.first_rival() for pool in pools)), None)
        if rival is not None:
            message = f"was committed as well as {_name(rival)}, and only one of them should be"
            yield _violation("DUPLICATE_EFFECT", write, commit.seq, message)
        else:
            yield _violation("UNEXPECTED_EFFECT", write, commit.seq, "was committed, and is not part of the job")

    def take_back(self, commit_id: str) -> None:
        write, expected = self.committed.get(commit_id), self._expected_of_commit.get(commit_id)
        if write is not None and self._first_commit.get(_subject(write)) is write:
            del self._first_commit[_subject(write)]
            self._undone.add(write.seq)
        if expected is not None and expected.done_by is write:
            self.job.mark(expected, None)

    def residue(self) -> object:
        """All of the past that a later event's judgement can depend on."""
        expected_effects = [
            (
                expected.done_by and _name(expected.done_by),
                expected.confirmed,
                any(pool.in_doubt for pool in expected.places),
            )
            for expected in self.job.expected_effects
        ]
        has_budget = any(terms.max_attempts for terms in self._terms.effects.values())
        attempts = sorted((effect, sorted(fields), count) for (effect, fields), count in self._attempts.items())
        settling = [_name(write) for write in self._awaiting_settle.values()]
        pools = {pool for expected in self.job.expected_effects for pool in expected.places}
        never_settling = {pool for pool in pools if any(seq not in self._awaiting_settle for seq in pool.in_doubt)}
        lasting = [not never_settling.isdisjoint(expected.places) for expected in self.job.expected_effects]
        commits = sorted((commit, _name(write), write.seq in self._undone) for commit, write in self.committed.items())
        return expected_effects, attempts if has_budget else None, settling, lasting, commits

    def job_of(self, write: Outbound) -> str | None:
        pools = self.job.pools_served_by(write)
        return pools[0].expected_effects[0].terms.job if pools else write.identity.get("job")

    def show(self, commit_id: str) -> None:
        if (expected := self._expected_of_commit.get(commit_id)) and self.committed[commit_id].seq not in self._undone:
            expected.confirmed = True

    def _record(self, commit_id: str, write: Outbound) -> None:
        job = self.job_of(write)
        # Only a faulty ledger gives an id out twice. It then stands for the later write.
        if (earlier := self.committed.get(commit_id)) and self.job_of(earlier) not in (None, job):
            del self.job.progress[self.job_of(earlier)].committed[commit_id]
        self.committed[commit_id] = self.job.progress[job].committed[commit_id] = write

    def _undo(self, write: Outbound) -> bool:
        """What has been undone is no longer done, and may be done again."""
        undone, expected_effects = self._terms_of(write).undoes, self.job.expected_effects
        found = undone and self._to_undo[undone].first_match(
            write.identity, lambda rank: expected_effects[rank[0]].done_by is self.requests[rank[1]]
        )
        if not found:
            return False
        position, seq = found
        self._undone.add(seq)
        self._first_commit.pop(_subject(self.requests[seq]), None)  # gone already, if its duplicate was undone first
        self.job.mark(expected_effects[position], None)
        expected_effects[position].confirmed = False
        return True

    def reply(self, reply: Reply) -> None:
        for shown in reply.shows:
            self.show(shown)
        request = self.requests.get(reply.request)
        if request is None:
            return
        if request.role == "write" and reply.outcome != "unknown":
            self._lift_doubt(request)
        elif request.role == "lookup" and (reply.status < 300 or reply.status == 404):
            for effect in request.effects:
                self._settle(request, self._to_settle[effect])

    def _settle(self, lookup: Outbound, writes: ByIdentity) -> None:
        """Absent proves nothing until the write can no longer land."""
        while oldest := writes.first_match(lookup.identity, lambda rank: rank[1] in self._awaiting_settle):
            write = self._awaiting_settle[oldest[1]]
            if lookup.time < write.time + (self._terms_of(write).settle or 0):
                return
            self._lift_doubt(write)

    def _lift_doubt(self, write: Outbound) -> None:
        self._awaiting_settle.pop(write.seq, None)
        for pool in self.job.pools_served_by(write):
            pool.lift_doubt(write)

    def _terms_of(self, write: Outbound) -> EffectTerms:
        return self._terms.effects.get(write.effects[0]) or EffectTerms()


def _subject(write: Outbound) -> _Subject:
    return write.effects[0], frozenset(write.identity.items())


def _name(write: Outbound) -> str:
    return describe_identity(write.effects[0], write.identity | write.details)


def _why(first: Outbound, second: Outbound) -> str:
    if first.key is None or second.key is None:
        return ""
    return ", under different idempotency keys" if first.key != second.key else ""


def _violation(code: Code, write: Outbound, seq: int, what: str) -> Violation:
    message = f"{_name(write)} {what}"
    return Violation(
        code=code, message=message, seq=seq, effect=write.effects[0], identity=write.identity, site=write.site
    )
