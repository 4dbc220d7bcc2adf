"""All that the world remembers of a run. A savepoint keeps a copy."""

from dataclasses import dataclass

from indoubt.world.call import Lessons
from indoubt.world.desk import Desk
from indoubt.world.journal import Journal
from indoubt.world.model.stand_in import ModelStandIn
from indoubt.world.service import ServiceStandIn


@dataclass
class Memory:
    journal: Journal
    lessons: Lessons
    model: ModelStandIn
    desks: dict[str, Desk]
    services: dict[str, ServiceStandIn]
    model_host: str | None = None  # only `init` learns one
