"""A call that is waiting for its fate. It is plain data: the connection that it came on stays with the runner."""

from dataclasses import dataclass
from typing import Any

from indoubt.history.events import AnyEvent, Reply
from indoubt.history.schedule import Fault
from indoubt.tester.faults import CallType, Sees


@dataclass
class Answer:
    """What a call gets if no fault comes between."""

    response: Any  # in whatever form its boundary sends
    event: AnyEvent | None = None  # recorded only if the response is really sent


@dataclass(eq=False)
class Call:
    """One request, or one point inside the agent at which a fault can strike."""

    type: CallType
    event: AnyEvent  # the engine records it
    service: str
    request: Any = None  # what its boundary needs in order to perform it
    settle: float | None = None
    max_attempts: int | None = None
    # The engine fills in the rest.
    worker: str = ""
    fault: Fault | None = None  # one that is due, and waits for the call to be performed
    answer: Answer | None = None
    wants: Sees = "answer"  # what its boundary is to answer with

    @property
    def shows(self) -> list[str]:
        """The commits that its true answer would show, once it has been performed."""
        return self.answer.event.shows if self.answer and isinstance(self.answer.event, Reply) else []

    @property
    def commits(self) -> bool:
        return self.type.is_request and self.type.commits(self.event)
