"""Two copies of one job. What they say is judged when both have ended, since one may finish the other's work."""

from collections.abc import Iterator
from typing import NamedTuple

from indoubt.checker.job import ExpectedJob
from indoubt.history.events import Claim, WorkerExit


class Word(NamedTuple):
    claim: Claim
    implied_by: WorkerExit | None


class Copies:
    """From the pause of the first, until neither is alive."""

    def __init__(self, first: str, *, has_claimed: bool) -> None:
        self.alive = {first}
        self.have_claimed = {first} if has_claimed else set()
        self.has_death = False  # one was killed, or failed without a word
        self._words: dict[str | None, dict[str, Word]] = {}  # by job, and then by worker

    def hear(self, worker: str, word: Word) -> None:
        self.have_claimed.add(worker)
        self._words.setdefault(word.claim.job, {})[worker] = word

    def verdicts(self, job: ExpectedJob) -> Iterator[Word]:
        """For each job, the one word that stands for both copies."""
        for name, by_worker in self._words.items():
            words = sorted(by_worker.values(), key=lambda word: word.claim.seq)
            said = [word for word in words if word.implied_by is None or word.claim.status != "committed"]
            successes = [word for word in said if word.claim.status == "committed"]
            expected = job.progress[name].expected_effects.values()
            is_done = all(effect.done_by is not None and effect.confirmed for effect in expected)
            exits = [word for word in words if word not in said]
            if successes:
                yield successes[-1]
            elif exits and (is_done or not (said or self.has_death)):
                yield exits[-1]  # otherwise that copy only stood aside
            elif said and not self.has_death:
                yield next((word for word in said if word.claim.status == "unknown"), said[-1])
