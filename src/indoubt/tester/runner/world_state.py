"""All that the world remembers of a run. A savepoint keeps a copy."""

from dataclasses import dataclass

from indoubt.tester.boundaries.effect_store import Desk
from indoubt.tester.boundaries.http.stand_in import ServiceStandIn
from indoubt.tester.boundaries.model.stand_in import ModelStandIn
from indoubt.tester.engine.calls import Lessons
from indoubt.tester.engine.journal import Journal


@dataclass
class Memory:
    journal: Journal
    lessons: Lessons
    model: ModelStandIn
    desks: dict[str, Desk]
    services: dict[str, ServiceStandIn]
    model_host: str | None = None  # only `init` learns one
