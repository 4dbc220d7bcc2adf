"""Exceptions with which a framework steers its run. They are no failures, and must reach it as they are."""

# By package and name, so that no framework need be imported.
# After a pause the framework calls the function again from its top, so its own rule is to pause before acting.
_PAUSES = {
    ("langgraph", "GraphInterrupt"),
    ("pydantic_ai", "ApprovalRequired"),
    ("mcp", "UrlElicitationRequiredError"),
    ("strands", "InterruptException"),
}
# These may come after the function has acted.
_HANDOVERS = {("langgraph", "GraphBubbleUp"), ("pydantic_ai", "CallDeferred")}


def is_pause(error: BaseException) -> bool:
    return not _PAUSES.isdisjoint(_names(error))


def is_control_flow(error: BaseException) -> bool:
    return not (_PAUSES | _HANDOVERS).isdisjoint(_names(error))


def _names(error: BaseException) -> list[tuple[str, str]]:
    return [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__]
