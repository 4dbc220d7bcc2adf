"""Every boundary."""

from indoubt.history.events import AnyEvent
from indoubt.tester.boundaries.allowed import AllowedBoundary
from indoubt.tester.boundaries.base import Boundary
from indoubt.tester.boundaries.data.boundary import DataBoundary
from indoubt.tester.boundaries.data.postgres.boundary import PostgresBoundary
from indoubt.tester.boundaries.data.redis.boundary import RedisBoundary
from indoubt.tester.boundaries.files.boundary import FilesBoundary
from indoubt.tester.boundaries.function import FunctionBoundary
from indoubt.tester.boundaries.http.boundary import HttpBoundary
from indoubt.tester.boundaries.mcp.boundary import McpBoundary
from indoubt.tester.boundaries.model.boundary import ModelBoundary
from indoubt.tester.boundaries.smtp import SmtpBoundary
from indoubt.tester.boundaries.workflow.boundary import WorkflowBoundary
from indoubt.tester.faults import CallType

# Where two want one variable, the later has it. In a draft, the later has the first pick.
BOUNDARIES: tuple[type[Boundary], ...] = (
    WorkflowBoundary,
    FilesBoundary,
    DataBoundary,
    AllowedBoundary,
    ModelBoundary,
    HttpBoundary,
    SmtpBoundary,
    PostgresBoundary,
    RedisBoundary,
    McpBoundary,
    FunctionBoundary,
)
BY_TABLE = {boundary.TABLE: boundary for boundary in BOUNDARIES}
DATABASES = {PostgresBoundary.TABLE: "db", RedisBoundary.TABLE: "redis"}  # with the name that a draft gives each
CALL_TYPES = [call_type for boundary in BOUNDARIES for call_type in boundary.CALL_TYPES]

_FIRST_TYPES = {(call_type.event, call_type.via): call_type for call_type in reversed(CALL_TYPES)}


def type_of(event: AnyEvent) -> CallType | None:
    """For a recorded event. Where two types share one, they are explored alike."""
    return _FIRST_TYPES.get((event.name, getattr(event, "via", None)))
