"""Rules about what was committed, and the evidence that workers were given about it."""

from collections import Counter
from collections.abc import Iterator

from indoubt.checker.job import Duty, Job
from indoubt.history.events import Commit, Outbound, Reply, describe_identity
from indoubt.history.record import EffectTerms, Terms
from indoubt.history.report import Code, Violation

_Subject = tuple[str, frozenset[tuple[str, str]]]


class Effects:
    def __init__(self, terms: Terms) -> None:
        self.job = Job(terms)
        self.committed: dict[str, Outbound] = {}
        self.requests: dict[int, Outbound] = {}
        self._terms = terms
        self._attempts: Counter[_Subject] = Counter()
        self._first_commit: dict[_Subject, Outbound] = {}
        self._duty_of_commit: dict[str, Duty] = {}
        self._awaiting_settle: dict[int, Outbound] = {}

    def request(self, request: Outbound) -> Iterator[Violation]:
        self.requests[request.seq] = request
        if request.role != "write":
            return
        for duty in self.job.duties_served_by(request):
            duty.attempts_in_doubt[request.seq] = duty.last_attempt = request
        terms = self._terms_of(request)
        if terms.settle is not None:
            self._awaiting_settle[request.seq] = request
        self._attempts[_subject(request)] += 1
        if terms.max_attempts is not None and self._attempts[_subject(request)] == terms.max_attempts + 1:
            message = f"got attempt {terms.max_attempts + 1}, and max_attempts is {terms.max_attempts}"
            yield _violation("BUDGET_EXCEEDED", request, request.seq, message)

    def commit(self, commit: Commit) -> Iterator[Violation]:
        write = self.requests[commit.request]
        if write.role != "write":
            return
        self.committed[commit.id] = write
        if self._undo(write):
            return
        duties = self.job.duties_served_by(write)
        first = self._first_commit.setdefault(_subject(write), write)
        duty = next((duty for duty in duties if duty.done_by is None), None)
        if first is not write:
            yield _violation("DUPLICATE_EFFECT", write, commit.seq, f"was committed twice{_why(first, write)}")
        if duty is not None:
            duty.done_by = write
            self._duty_of_commit[commit.id] = duty
            return
        if duties:
            self._duty_of_commit[commit.id] = duties[0]
        if first is not write:
            return
        rival = next((d.done_by for d in duties if d.done_by and d.done_by.effects != write.effects), None)
        if rival is not None:
            message = f"was committed as well as {_name(rival)}, and only one of them should be"
            yield _violation("DUPLICATE_EFFECT", write, commit.seq, message)
        else:
            yield _violation("UNEXPECTED_EFFECT", write, commit.seq, "was committed, and is not part of the job")

    def residue(self) -> object:
        """All of the past that a later event's judgement can depend on."""
        duties = [
            (duty.done_by and _name(duty.done_by), duty.confirmed, bool(duty.attempts_in_doubt))
            for duty in self.job.duties
        ]
        has_budget = any(terms.max_attempts for terms in self._terms.effects.values())
        attempts = sorted((effect, sorted(fields), count) for (effect, fields), count in self._attempts.items())
        settling = [_name(write) for write in self._awaiting_settle.values()]
        lasting = [any(seq not in self._awaiting_settle for seq in duty.attempts_in_doubt) for duty in self.job.duties]
        commits = sorted((commit, _name(write)) for commit, write in self.committed.items())
        return duties, attempts if has_budget else None, settling, lasting, commits

    def job_of(self, write: Outbound) -> str | None:
        return next((duty.expected.job for duty in self.job.duties_served_by(write)), write.identity.get("job"))

    def show(self, commit_id: str) -> None:
        if duty := self._duty_of_commit.get(commit_id):
            duty.confirmed = True

    def _undo(self, write: Outbound) -> bool:
        """What has been undone is no longer done, and may be done again."""
        undone = self._terms_of(write).undoes
        for duty in self.job.duties if undone else ():
            done = duty.done_by
            if (
                done
                and done.effects == [undone]
                and all(done.identity.get(k, v) == v for k, v in write.identity.items())
            ):
                del self._first_commit[_subject(done)]
                duty.done_by, duty.confirmed = None, False
                return True
        return False

    def reply(self, reply: Reply) -> None:
        for shown in reply.shows:
            self.show(shown)
        request = self.requests.get(reply.request)
        if request is None:
            return
        # A 5xx other than 503 may come from a gateway that lost the real answer, and 409 means "in flight".
        if request.role == "write" and (reply.status < 500 or reply.status == 503) and reply.status != 409:
            self._lift_doubt(request)
        elif request.role == "lookup" and (reply.status < 300 or reply.status == 404):
            for write in [write for write in self._awaiting_settle.values() if self._settles(request, write)]:
                self._lift_doubt(write)

    def _settles(self, lookup: Outbound, write: Outbound) -> bool:
        """Absent proves nothing until the write can no longer land."""
        return (
            write.effects[0] in lookup.effects
            and all(write.identity.get(name, value) == value for name, value in lookup.identity.items())
            and lookup.time >= write.time + (self._terms_of(write).settle or 0)
        )

    def _lift_doubt(self, write: Outbound) -> None:
        self._awaiting_settle.pop(write.seq, None)
        for duty in self.job.duties_served_by(write):
            duty.attempts_in_doubt.pop(write.seq, None)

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
